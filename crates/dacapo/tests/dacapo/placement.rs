//! Models that the reference, standing in for a GPU, shares with the CPU.

use dacapo::{Device, Error, Model, ModelOptions, Request, SessionOptions, Speculation};

use crate::{answer, fixture, random_prompt};

fn reference() -> ModelOptions {
    ModelOptions::new().device(Device::Reference).threads(1)
}

fn sizes(context: usize) -> SessionOptions {
    SessionOptions::new().context(context).micro_batch(32)
}

fn greedy(prompt: Vec<u32>) -> Request {
    Request::new(prompt).sampling(dacapo::Sampling::greedy()).ignore_end_of_text(true).max_tokens(8)
}

fn whole_bytes(name: &str, sizes: &SessionOptions) -> u64 {
    let layout = Model::open(fixture(name), &reference()).unwrap().layout(sizes).unwrap();
    assert_eq!(layout.host_bytes, 0);
    layout.weight_bytes + layout.cache_bytes + layout.scratch_bytes
}

#[test]
fn experts_leave_a_shrinking_device_first_then_layers_and_then_it_is_refused() {
    let (whole, mut notes) = (whole_bytes("qwen35moe", &sizes(64)), Vec::new());
    for limit in (1..=100).rev().map(|percent| whole * percent / 100) {
        let model = Model::open(fixture("qwen35moe"), &reference().gpu_memory(limit)).unwrap();
        match model.layout(&sizes(64)) {
            Ok(layout) => {
                assert!(layout.weight_bytes + layout.cache_bytes + layout.scratch_bytes <= limit);
                assert_eq!(layout.notes.len(), usize::from(limit < whole));
                notes.extend(layout.notes);
            }
            Err(Error::OutOfMemory(message)) => notes.push(message),
            Err(error) => panic!("{error}"),
        }
    }
    let first = |mark: &str| notes.iter().position(|note| note.contains(mark)).expect(mark);
    let order =
        ["the experts of 1 of", "the experts of 2 of", "layers and the experts", "--gpu-memory"].map(first);
    assert!(order.is_sorted(), "{notes:#?}");
}

#[test]
fn explicit_placement_overrides_the_plan() {
    let layout =
        |options: ModelOptions| Model::open(fixture("qwen3moe"), &options).unwrap().layout(&sizes(64));
    assert!(
        layout(reference().cpu_expert_layers(1)).unwrap().notes[0].contains("the experts of 1 of 2 layers")
    );
    assert!(layout(reference().gpu_layers(0)).unwrap().notes[0].contains("2 of 2 layers"));
    let tight = reference().gpu_memory(whole_bytes("qwen3moe", &sizes(64)) - 1);
    assert!(layout(tight.clone()).is_ok());
    assert!(layout(tight.gpu_layers(99)).unwrap_err().to_string().contains("-ngl"));
}

#[test]
fn weights_move_for_a_larger_session_once_no_other_uses_them() {
    let limit = whole_bytes("llama", &sizes(256)) - 1;
    let model = Model::open(fixture("llama"), &reference().gpu_memory(limit)).unwrap();
    let mut first = model.session(&sizes(64)).unwrap();
    let tokens = answer(&mut first, greedy(random_prompt(1, 40))).tokens;
    assert_eq!(first.layout().host_bytes, 0);
    drop(first);
    let mut second = model.session(&sizes(256)).unwrap();
    assert!(second.layout().host_bytes > 0);
    assert_eq!(answer(&mut second, greedy(random_prompt(1, 40))).tokens, tokens);
}

#[test]
fn a_split_model_caches_prefixes_speculates_and_serves() {
    for name in ["qwen35moe", "gemma3"] {
        let prompt = random_prompt(2, 10).repeat(5);
        let whole = Model::open(fixture(name), &reference()).unwrap();
        let want = answer(&mut whole.session(&sizes(128)).unwrap(), greedy(prompt.clone())).tokens;
        let model = Model::open(fixture(name), &reference().gpu_layers(1).cpu_expert_layers(99)).unwrap();
        let variants = [
            sizes(128),
            sizes(128).speculation(Speculation::ngrams()),
            sizes(128).deterministic(true),
            sizes(128).serving(true).sequences(2),
        ];
        for options in variants {
            let mut session = model.session(&options).unwrap();
            assert!(session.layout().host_bytes > 0);
            assert_eq!(answer(&mut session, greedy(prompt.clone())).tokens, want, "{name}, {options:?}");
            let again = answer(&mut session, greedy(prompt.clone()));
            assert!(again.tokens == want && again.usage.cached_tokens >= 32, "{name}, {options:?}");
        }
    }
}
