//! The public interface, on the tiny models of testdata/fixtures.

mod adapters;
mod batching;
mod context_shift;
mod draft_heads;
mod embeddings;
mod file_defaults;
mod images;
mod multi_gpu;
mod placement;
mod reasoning;
mod requests;
mod slots;
mod speculation;
mod vulkan;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dacapo::{
    CacheType, Device, Error, Event, Finish, Logprobs, Model, ModelOptions, Request, RequestId, Session,
    SessionOptions, Usage,
};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../testdata/fixtures/{name}.gguf"))
}

fn open(path: PathBuf) -> Model {
    Model::open(path, &ModelOptions::new().device(Device::Cpu).threads(1)).unwrap()
}

/// Tokens that every fixture has, and none of them a control token.
fn random_prompt(seed: u64, len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u32(5..32)).collect()
}

/// All the events of one request.
#[derive(Debug, Default)]
struct Answer {
    tokens: Vec<u32>,
    text: String,
    logprobs: Vec<Logprobs>,
    prompt_logprobs: Vec<(usize, Logprobs)>,
    logits: Vec<(usize, Vec<f32>)>,
    end: Option<Result<Finish, Error>>,
    usage: Usage,
}

fn answers(session: &mut Session) -> BTreeMap<RequestId, Answer> {
    let mut answers = BTreeMap::<_, Answer>::new();
    for event in session.events() {
        let answer = answers.entry(event.request()).or_default();
        assert_eq!(answer.end, None, "{event:?} came after the end");
        match event {
            Event::Token { id, text, logprobs, .. } => {
                answer.tokens.push(id);
                answer.text += &text;
                answer.logprobs.extend(logprobs);
            }
            Event::PromptToken { position, logprobs, .. } => {
                answer.prompt_logprobs.push((position, logprobs))
            }
            Event::Logits { position, values, .. } => answer.logits.push((position, values)),
            Event::Finished { reason, usage, .. } => (answer.end, answer.usage) = (Some(Ok(reason)), usage),
            Event::Failed { error, .. } => answer.end = Some(Err(error)),
            _ => unreachable!(),
        }
    }
    answers
}

fn answer(session: &mut Session, request: Request) -> Answer {
    let id = session.submit(request).unwrap();
    answers(session).remove(&id).unwrap()
}

#[test]
fn models_are_shared_between_threads_and_sessions_move_to_them() {
    let model = open(fixture("llama"));
    let generate =
        |mut session| answer(&mut session, Request::new([5]).ignore_end_of_text(true).max_tokens(3));
    let options = dacapo::SessionOptions::new();
    let moved = model.session(&options).unwrap();
    std::thread::scope(|scope| {
        let threads =
            [scope.spawn(|| generate(moved)), scope.spawn(|| generate(model.session(&options).unwrap()))];
        assert_eq!(threads.map(|thread| thread.join().unwrap().tokens.len()), [3, 3]);
    });
}

#[test]
fn each_quantized_half_of_the_cache_takes_34_bytes_for_64() {
    let bytes = |keys, values| {
        let options = ModelOptions::new().device(Device::Cpu).cache_types(keys, values);
        let model = Model::open(fixture("llama"), &options).unwrap();
        model.layout(&SessionOptions::new().context(256)).unwrap().cache_bytes
    };
    let whole = bytes(CacheType::F16, CacheType::F16);
    assert_eq!(bytes(CacheType::Q8_0, CacheType::Q8_0) * 64, whole * 34);
    assert_eq!(bytes(CacheType::F16, CacheType::Q8_0) * 128, whole * (64 + 34));
    assert_eq!(bytes(CacheType::Q4_0, CacheType::BF16) * 128, whole * (18 + 64));
}
