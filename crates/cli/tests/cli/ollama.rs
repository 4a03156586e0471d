//! Tokenizers and templates of files as Ollama stores them. Their weights are tested in crates/models.

use dacapo::{Device, Message, Model, ModelOptions, Tokenizer};
use dacapo_gguf::{Gguf, Metadata};

use crate::{Folder, testdata};

const TEXT: &str = "def f(x):\n\n    return self.value_1234567 # DON'T, naïve 長 👋\n";

fn rewritten(folder: &Folder, source: &str, change: impl FnOnce(&mut Metadata)) -> std::path::PathBuf {
    folder.copy(source, "m.gguf");
    folder.edit("ollama.gguf", |metadata, _| change(metadata));
    folder.path("ollama.gguf")
}

fn tokens(kind: &str, change: impl FnOnce(&mut Metadata)) -> dacapo::Result<Vec<u32>> {
    let folder = Folder::new();
    Ok(Tokenizer::open(rewritten(&folder, &format!("tokenizers/{kind}.gguf"), change))?.encode(TEXT))
}

#[test]
fn a_missing_pre_tokenizer_is_inferred_or_asked_for() {
    let known = [("llama-bpe", "llama"), ("glm4", "deepseek2"), ("qwen2", "qwen3"), ("qwen35", "qwen35")];
    for (kind, architecture) in known {
        let want = tokens(kind, |_| {}).unwrap();
        assert_ne!(
            tokens(kind, |metadata| drop(metadata.insert("tokenizer.ggml.pre", "gpt-2"))).unwrap(),
            want
        );
        for pre in [None, Some("default"), Some("")] {
            let found = tokens(kind, |metadata| {
                metadata.insert("general.architecture", architecture);
                metadata.remove("tokenizer.ggml.pre");
                pre.and_then(|pre| metadata.insert("tokenizer.ggml.pre", pre));
            });
            assert_eq!(found.unwrap(), want, "{kind} with {pre:?}");
        }
    }
    let unnamed = |kind| tokens(kind, |metadata| drop(metadata.remove("tokenizer.ggml.pre")));
    assert_eq!(unnamed("gpt-2"), tokens("gpt-2", |_| {}));

    let (folder, remedy) = (Folder::new(), "--override-kv tokenizer.ggml.pre=str:");
    rewritten(&folder, "tokenizers/qwen2.gguf", |metadata| drop(metadata.remove("tokenizer.ggml.pre")));
    folder.refuses("tokenize -m ollama.gguf -p a.n", &[remedy]);
    let repaired = folder.run(&format!("tokenize -m ollama.gguf -p a.n {remedy}qwen2"));
    assert_eq!(repaired, folder.run("tokenize -m m.gguf -p a.n"));
}

#[test]
fn gemmas_tokenizers_may_be_misnamed() {
    let cases =
        [("gemma4", "gemma4", "llama"), ("gemma-spm", "gemma3n", "gpt2"), ("gemma-spm", "gemma3", "llama")];
    for (kind, architecture, name) in cases {
        let found = tokens(kind, |metadata| {
            metadata.insert("general.architecture", architecture);
            metadata.insert("tokenizer.ggml.model", name);
            metadata.remove("tokenizer.ggml.add_space_prefix");
            let (normal, byte) = (1, 6);
            let types: Vec<i32> = metadata.require("tokenizer.ggml.token_type").unwrap();
            let types = types.into_iter().map(|kind| if kind == byte { normal } else { kind });
            metadata.insert("tokenizer.ggml.token_type", Vec::from_iter(types));
        });
        assert_eq!(found, tokens(kind, |_| {}), "{architecture}");
    }
}

#[test]
fn gemma3_without_a_template_chats() {
    let folder = Folder::new();
    let path = rewritten(&folder, "fixtures/gemma3.gguf", |metadata| {
        metadata.remove("gemma3.attention.layer_norm_rms_epsilon");
    });
    assert!(
        !Gguf::open(testdata("fixtures/gemma3.gguf")).unwrap().metadata().contains("tokenizer.chat_template")
    );
    let model = Model::open(path, &ModelOptions::new().device(Device::Cpu).threads(1)).unwrap();
    let turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye")];
    assert_eq!(
        model.chat_prompt(&turns.map(|(role, text)| Message::new(role, text))).unwrap(),
        "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n\
         <start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    );
}
