//! Images, on the tiny models and towers of testdata/towers.

use std::io::Cursor;

use dacapo::{
    Chat, Device, Error, Finish, Image, Message, Model, ModelOptions, Request, Sampling, Session,
    SessionOptions, Speculation,
};
use dacapo_conformance::nmse;
use dacapo_gguf::{Gguf, Tensor};
use dacapo_models::fixtures::towers::{self, Expected, NAMES, files};
use dacapo_models::fixtures::{LIMIT, draft_head_path};
use image::{DynamicImage, ImageFormat, RgbaImage};
use serde_json::{Value, json};

use crate::{answer, answers};

/// Tiles, tokens that see each other, M-RoPE with recurrent state, and text within an image.
const KINDS: [&str; 4] = ["idefics3", "gemma3", "qwen35", "pixtral"];

fn options(name: &str) -> ModelOptions {
    ModelOptions::new().device(Device::Cpu).threads(1).mmproj(files(name).1)
}

fn open(name: &str) -> Model {
    Model::open(files(name).0, &options(name)).unwrap()
}

fn bytes(file: &str) -> Vec<u8> {
    std::fs::read(towers::path(file)).unwrap()
}

fn picture(file: &str) -> Image {
    Image::new(bytes(file)).unwrap()
}

fn saved(pixels: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    pixels.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn wide() -> DynamicImage {
    image::load_from_memory(&bytes("wide.png")).unwrap()
}

/// The question of the fixtures, about these two images.
fn question(images: [&Image; 2]) -> Value {
    let [first, second] = images.map(|it| json!({"type": "image_url", "image_url": {"url": it.to_url()}}));
    let [middle, end] =
        ["Does this picture show the same as", ", or not?"].map(|text| json!({"type": "text", "text": text}));
    json!({"role": "user", "content": [first, middle, second, end]})
}

fn usual_question() -> Value {
    question([&picture("wide.png"), &picture("tall.png")])
}

/// The prompt's tokens, and a greedy request that gives the logits of so many last ones.
fn request(model: &Model, messages: &[Value], logits: usize) -> (Vec<u32>, Request) {
    let turn = model.turn(&Chat::new(messages.into())).unwrap();
    let (tokens, images) = model.encode_with_images(&turn.prompt, &turn.images).unwrap();
    let request = Request::new(&tokens[..]).images(images).sampling(Sampling::greedy());
    let request = request.ignore_end_of_text(true).max_tokens(1).logits(tokens.len() - logits);
    (tokens, request)
}

fn logits(session: &mut Session, request: Request) -> Vec<f32> {
    let answer = answer(session, request);
    assert_eq!(answer.end, Some(Ok(Finish::MaxTokens)));
    answer.logits.into_iter().flat_map(|(_, row)| row).collect()
}

fn check_against_transformers(place: impl Fn(ModelOptions) -> ModelOptions, limit: f64) {
    let errors = NAMES.map(|name| {
        let model = Model::open(files(name).0, &place(options(name))).unwrap();
        let expected = Expected::load(name);
        let rows = expected.logits.len() / model.info().vocabulary;
        // The smaller steps end within images, where the model allows that.
        let errors = [512, if name.starts_with("gemma") { 70 } else { 7 }].map(|micro_batch| {
            let (tokens, request) = request(&model, &[usual_question()], rows);
            let text = tokens.iter().zip(&expected.tokens).map(|(&own, token)| token.map(|_| own));
            assert_eq!((tokens.len(), &text.collect()), (expected.tokens.len(), &expected.tokens), "{name}");
            let mut session = model.session(&SessionOptions::new().micro_batch(micro_batch)).unwrap();
            nmse(&logits(&mut session, request), &expected.logits)
        });
        println!("{name} on {}: NMSE {:.1e} and {:.1e}", model.device().device, errors[0], errors[1]);
        (name, errors)
    });
    assert!(errors.iter().flat_map(|(_, errors)| errors).all(|&error| error < limit), "{errors:?}");
}

#[test]
fn every_family_has_the_tokens_and_logits_of_transformers() {
    // The reference rounds so little that a slip in resizing would show.
    check_against_transformers(|options| options.device(Device::Reference), 1e-9);
    check_against_transformers(|options| options.device(Device::Cpu), LIMIT);
}

#[test]
fn a_model_that_is_split_with_the_cpu_has_them_too() {
    check_against_transformers(|options| options.device(Device::Reference).gpu_layers(1), LIMIT);
}

#[test]
fn a_model_on_two_devices_has_them_too() {
    for mode in [dacapo::SplitMode::Layer, dacapo::SplitMode::Tensor] {
        check_against_transformers(|options| crate::multi_gpu::shared(options, mode, 2), LIMIT);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_family_has_the_tokens_and_logits_of_transformers_on_the_card() {
    check_against_transformers(|options| options.device(Device::Cuda), LIMIT);
}

#[test]
#[ignore = "needs a GPU with Vulkan"]
fn vulkan_has_them_too_on_the_card() {
    check_against_transformers(|options| options.device(Device::Vulkan), LIMIT);
}

#[test]
fn a_tower_changes_nothing_for_text() {
    for name in NAMES {
        let [blind, seeing] = [crate::open(files(name).0), open(name)].map(|model| {
            let (_, request) = request(&model, &[json!({"role": "user", "content": "What is a fugue?"})], 9);
            logits(&mut model.session(&SessionOptions::new()).unwrap(), request)
        });
        assert!(nmse(&seeing, &blind) < 1e-6, "{name}");
    }
}

#[test]
fn the_prefix_cache_knows_an_image_by_its_content() {
    let mirrored = Image::new(saved(wide().fliph(), ImageFormat::Png)).unwrap();
    for name in KINDS {
        let (model, sizes) = (open(name), SessionOptions::new().deterministic(true));
        let mut session = model.session(&sizes).unwrap();
        // The tokens from the cache and the views encoded, once the logits have proved to be those of a new session.
        let mut ask = |messages: &[Value]| {
            let before = session.stats().encoded_views;
            let got = answer(&mut session, request(&model, messages, 1).1);
            let want = answer(&mut model.session(&sizes).unwrap(), request(&model, messages, 1).1);
            assert!(got.logits == want.logits, "{name}");
            (got.usage, session.stats().encoded_views - before, got.logits)
        };
        let (first, views, first_logits) = ask(&[usual_question()]);
        assert!(first.cached_tokens == 0 && views >= 2, "{name}");

        let more = ["assistant", "user"].map(|role| json!({"role": role, "content": "Why?"}));
        let (follow_up, views, _) = ask(&[&[usual_question()], &more[..]].concat());
        assert!(follow_up.cached_tokens + 32 > first.prompt_tokens && views == 0, "{name}: {follow_up:?}");

        let (other, views, logits) = ask(&[question([&mirrored, &picture("tall.png")])]);
        assert_eq!((other.prompt_tokens, other.cached_tokens), (first.prompt_tokens, 0), "{name}");
        assert!(views > 0 && logits != first_logits, "{name}");

        // In another order, the images' keys are of no use, but their embeddings are.
        let (swapped, views, _) = ask(&[question([&picture("tall.png"), &picture("wide.png")])]);
        assert_eq!((swapped.cached_tokens, views), (0, 0), "{name}");
    }
}

#[test]
fn requests_with_images_share_steps_and_survive_preemption() {
    let (wide, tall) = (picture("wide.png"), picture("tall.png"));
    let chats = [[&wide, &tall], [&tall, &wide], [&tall, &tall], [&wide, &wide]].map(question);
    for name in KINDS {
        let model = open(name);
        let sizes = SessionOptions::new().context(400).micro_batch(48).deterministic(true);
        let request = |chat: &Value| request(&model, std::slice::from_ref(chat), 1).1.max_tokens(130);
        let mut session = model.session(&sizes.clone().sequences(4)).unwrap();
        chats.iter().for_each(|chat| _ = session.submit(request(chat)).unwrap());
        for (got, chat) in answers(&mut session).into_values().zip(&chats) {
            let want = answer(&mut model.session(&sizes).unwrap(), request(chat));
            assert!(got.tokens.len() == 130 && got.logits == want.logits, "{name}");
        }
        assert!(session.stats().preemptions > 0, "{name}");
    }
}

#[test]
fn a_context_shift_drops_an_image_whole_and_moves_the_next() {
    let part = |file| json!({"type": "image_url", "image_url": {"url": picture(file).to_url()}});
    let chat = |parts: Value| [json!({"role": "user", "content": parts})];
    let model = open("qwen3vl");
    let (tokens, whole) = request(&model, &chat(json!([part("wide.png"), part("tall.png")])), 1);
    let sizes = SessionOptions::new().context(tokens.len() + 1).deterministic(true);
    // Half of what is not kept ends within the first image, so all of that goes.
    let (rest, _) = request(&model, &chat(json!([part("tall.png")])), 1);
    let kept = tokens.iter().position(|&token| token == tokens[tokens.len() - 3]).unwrap();
    let shifting = whole.context_shift(true).keep_tokens(kept).max_tokens(3).logprobs(9);
    let got = answer(&mut model.session(&sizes).unwrap(), shifting);
    assert_eq!(got.usage.dropped_tokens, tokens.len() - rest.len() - 2);

    // What is left is the same as a prompt whose first image is empty.
    let turn = model.turn(&Chat::new(chat(json!([part("tall.png")])).into())).unwrap();
    let prompt = turn.prompt.replace("<|vision_start|>", "<|vision_start|><|vision_end|><|vision_start|>");
    let (left, images) = model.encode_with_images(&prompt, &turn.images).unwrap();
    let left = [&left[..], &got.tokens[..2]].concat();
    let fresh = Request::new(&left[..]).images(images).sampling(Sampling::greedy()).ignore_end_of_text(true);
    let want = answer(&mut model.session(&sizes).unwrap(), fresh.max_tokens(1).logprobs(9));
    assert_eq!(want.logprobs[0], got.logprobs[2]);
}

#[test]
fn every_kind_of_model_goes_on_through_context_shifts() {
    for name in KINDS {
        let model = open(name);
        let (tokens, request) = request(&model, &[usual_question()], 1);
        let mut session = model.session(&SessionOptions::new().context(tokens.len() + 4)).unwrap();
        let got = answer(&mut session, request.context_shift(true).max_tokens(2 * tokens.len()));
        assert!(got.end == Some(Ok(Finish::MaxTokens)) && got.usage.dropped_tokens > tokens.len(), "{name}");
    }
}

#[test]
fn speculation_changes_no_answer_about_an_image() {
    for name in KINDS {
        let (model, sizes) = (open(name), SessionOptions::new().deterministic(true));
        // Among so few tokens, n-grams repeat.
        let request =
            || request(&model, &[usual_question()], 1).1.max_tokens(60).allowed_tokens([40, 41, 42]);
        let want = answer(&mut model.session(&sizes.clone().speculation(None)).unwrap(), request());
        let blind = Speculation::model(crate::open(files(name).0)).text_tokens(0, 0);
        for speculation in [blind, Speculation::ngrams().min_match(1)] {
            let mut session = model.session(&sizes.clone().speculation(speculation.adaptive(false))).unwrap();
            assert!(answer(&mut session, request()).logits == want.logits, "{name}");
            assert!(session.stats().drafted_tokens > 0, "{name}");
        }
    }
}

/// Qwen3.5 has such a head, and both it and the tower are loaded unasked.
#[test]
fn a_draft_head_changes_no_answer_about_an_image() {
    let (file, donor) =
        (Gguf::open(files("qwen35").0).unwrap(), Gguf::open(draft_head_path("qwen35")).unwrap());
    let moved = |file: &Gguf, from: &str, to: &str| {
        let renamed = |tensor: &Tensor| {
            Some(Tensor { name: format!("{to}{}", tensor.name.strip_prefix(from)?), ..tensor.clone() })
        };
        Vec::from_iter(file.tensors().iter().filter_map(renamed))
    };
    let head = [moved(&file, "blk.3.", "blk.4."), moved(&donor, "blk.2.nextn.", "blk.4.nextn.")];
    let mut metadata = file.metadata().clone();
    metadata.insert("qwen35.block_count", 5_u32);
    metadata.insert("qwen35.nextn_predict_layers", 1_u32);
    let file = Gguf::new(metadata, [file.tensors(), &head.concat()].concat());

    let (model, sizes) =
        (Model::internal_from_file(file, &options("qwen35")).unwrap(), SessionOptions::new());
    let request = || request(&model, &[usual_question()], 1).1.max_tokens(30);
    let drafts = Speculation::default().text_tokens(0, 0).adaptive(false);
    let mut session = model.session(&sizes.clone().deterministic(true).speculation(drafts)).unwrap();
    let want = answer(&mut open("qwen35").session(&sizes.deterministic(true)).unwrap(), request());
    assert!(answer(&mut session, request()).logits == want.logits);
    assert!(session.layout().has_draft_head && session.stats().drafted_tokens > 0);
}

#[test]
fn every_way_to_save_a_picture_shows_the_same_one() {
    let model = open("qwen3vl");
    let mut session = model.session(&SessionOptions::new().prefix_cache(false)).unwrap();
    let mut seen = |file: Vec<u8>| {
        let image = Image::new(file).unwrap();
        assert_eq!((image.width(), image.height()), (101, 58));
        logits(&mut session, request(&model, &[question([&image, &image])], 8).1)
    };
    let png = |pixels: DynamicImage| saved(pixels, ImageFormat::Png);
    let holed = |hole: [u8; 4]| {
        let whole = wide().to_rgba8();
        png(RgbaImage::from_fn(101, 58, |x, y| if x < 50 { hole.into() } else { whole[(x, y)] }).into())
    };
    let grey = wide().grayscale();
    for (kind, file, plain) in [
        ("bmp", saved(wide(), ImageFormat::Bmp), png(wide())),
        ("webp", saved(wide(), ImageFormat::WebP), png(wide())),
        ("16 bits", png(wide().to_rgb16().into()), png(wide())),
        ("grey", png(grey.clone()), png(grey.to_rgb8().into())),
        ("gif", saved(grey.to_rgb8(), ImageFormat::Gif), png(grey.clone())),
        ("transparent", holed([9, 0, 0, 0]), holed([255; 4])),
        ("translucent", holed([0, 0, 255, 128]), holed([127, 127, 255, 255])),
    ] {
        assert!(seen(file) == seen(plain), "{kind}");
    }
    // JPEG loses a little, which is far less than what a turn the wrong way or inverted inks would change.
    let (want, mut inverted) = (seen(png(wide())), wide());
    inverted.invert();
    let wrong = [wide().rotate180(), inverted].map(|pixels| nmse(&seen(png(pixels)), &want));
    for file in ["turned.jpg", "cmyk.jpg"] {
        let error = nmse(&seen(bytes(file)), &want);
        assert!(wrong.iter().all(|&wrong| 30.0 * error < wrong), "{file}: {error:.1e}, beside {wrong:?}");
    }
}

#[test]
fn images_of_any_shape_are_read_within_the_limit_on_tokens() {
    for name in NAMES {
        let model = open(name);
        let mut session = model.session(&SessionOptions::new()).unwrap();
        for (width, height) in [(1, 1), (3000, 1), (2, 3000)] {
            let image = Image::new(saved(RgbaImage::new(width, height), ImageFormat::Png)).unwrap();
            let (tokens, request) = request(&model, &[question([&image, &image])], 1);
            let is_finite = logits(&mut session, request).iter().all(|logit| logit.is_finite());
            assert!(is_finite && tokens.len() < 300, "{name}, {width} x {height}");
        }
    }
}

#[test]
fn limits_on_an_images_tokens_are_obeyed_or_refused() {
    let tokens = |name, min: Option<usize>, max: Option<usize>| {
        let model = Model::open(files(name).0, &options(name).image_tokens(min, max))?;
        let turn = model.turn(&[Message::new("user", "").image(picture("wide.png"))].iter().collect())?;
        let tokens = model.encode_with_images(&turn.prompt, &turn.images)?.0;
        let count = |token: &u32| tokens.iter().filter(|&other| other == token).count();
        Ok::<_, Error>(tokens.iter().map(count).max().unwrap())
    };
    for name in ["idefics3", "gemma4", "qwen3vl", "mistral3"] {
        assert!(
            tokens(name, None, None).unwrap() > 16 && tokens(name, None, Some(16)).unwrap() <= 16,
            "{name}"
        );
    }
    assert!(tokens("qwen3vl", Some(100), Some(200)).unwrap() >= 100);
    for (name, min, max, remedy) in [
        ("gemma3", None, Some(16), "--image-max-tokens 36 or more"),
        ("gemma3", Some(37), None, "--image-min-tokens 36 or less"),
        ("qwen3vl", None, Some(0), "--image-max-tokens from 1"),
        ("qwen3vl", None, Some(usize::MAX), "--image-max-tokens from 1"),
    ] {
        let refusal = tokens(name, min, max).unwrap_err().to_string();
        assert!(refusal.contains(remedy), "{refusal}");
    }
    for name in NAMES {
        // None of these may panic.
        for limit in [Some(0), Some(1), Some(usize::MAX)] {
            assert!(
                [tokens(name, limit, None), tokens(name, None, limit)].iter().flatten().all(|&n| n < 300)
            );
        }
    }
}

#[test]
fn a_broken_image_is_refused_before_it_reaches_a_session() {
    let model = open("gemma3");
    let refusal = |file: &[u8]| {
        let chat = [Message::new("user", "").image(Image::new(file)?)];
        model.turn(&chat.iter().collect()).map(drop)
    };
    let mut huge = saved(wide(), ImageFormat::Bmp);
    huge[18..26].copy_from_slice([9000_u32; 2].map(u32::to_le_bytes).as_flattened());
    let (png, jpeg) = (bytes("wide.png"), bytes("turned.jpg"));
    for (file, words) in [
        (&b""[..], "no PNG, JPEG"),
        (b"<svg/>", "no PNG, JPEG"),
        (&png[..20], "damaged"),
        (&png[..png.len() / 2], "damaged"),
        (&jpeg[..jpeg.len() / 2], "ends early"),
        (&huge, "9000 x 9000 pixels"),
    ] {
        assert!(matches!(refusal(file), Err(Error::Invalid(text)) if text.contains(words)), "{words}");
    }
}

#[test]
fn a_users_text_cannot_stand_for_an_image() {
    for name in KINDS {
        let marks = "<image> <start_of_image> <|image_pad|> [IMG]";
        let chat = [Message::new("user", marks).image(picture("tall.png"))];
        let model = open(name);
        let turn = model.turn(&chat.iter().collect()).unwrap();
        let (tokens, _) = model.encode_with_images(&turn.prompt, &turn.images).unwrap();
        assert!(model.tokenizer().unwrap().decode(&tokens).contains(marks), "{name}");
    }
}

#[test]
fn a_tower_must_suit_its_model_and_its_images_a_step() {
    for (model, tower, words) in [
        ("gemma3", files("qwen35").1, "goes with"),
        ("qwen3vl", files("qwen35").1, "values"),
        ("gemma3", files("gemma3").0, "no mmproj"),
    ] {
        let refusal = Model::open(files(model).0, &options(model).mmproj(tower)).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
    let model = open("gemma3");
    let mut session = model.session(&SessionOptions::new().micro_batch(35)).unwrap();
    let refusal = session.submit(request(&model, &[usual_question()], 1).1).unwrap_err();
    assert!(refusal.to_string().contains("-ub 36") && session.is_idle(), "{refusal}");
}

/// The reference stands in for a GPU.
#[test]
fn a_tower_takes_its_share_of_the_devices_memory_unless_it_runs_on_the_cpu() {
    let (options, sizes) = (options("gemma3").device(Device::Reference), SessionOptions::new().context(256));
    let layout = |options: ModelOptions| Model::open(files("gemma3").0, &options).unwrap().layout(&sizes);
    let free = layout(options.clone()).unwrap();
    let model_bytes = free.weight_bytes + free.cache_bytes + free.scratch_bytes;
    assert!(free.tower_bytes > files("gemma3").1.metadata().unwrap().len() / 2);
    assert_eq!(layout(options.clone().gpu_memory(model_bytes + free.tower_bytes)), Ok(free.clone()));
    assert_ne!(layout(options.clone().gpu_memory(model_bytes + free.tower_bytes - 1)), Ok(free.clone()));
    let refusal = layout(options.clone().gpu_memory(free.tower_bytes)).unwrap_err().to_string();
    assert!(refusal.contains("vision tower") && refusal.contains("--no-mmproj"), "{refusal}");

    let apart = layout(options.mmproj_on_cpu(true).gpu_memory(model_bytes)).unwrap();
    assert_eq!((apart.tower_bytes, apart.host_bytes, apart.micro_batch), (0, 0, free.micro_batch));
}
