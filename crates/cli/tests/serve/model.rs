//! A fixture with a vocabulary that spells any text, and whose words a request can dictate.

use std::path::Path;

use dacapo_gguf::{Gguf, Tensor};
use serde_json::{Value, json};

pub const PLAIN_TEMPLATE: &str =
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]";

const END: u32 = 2;
const FIRST_BYTE: u32 = 3;
const FIRST_WORD: u32 = FIRST_BYTE + 256;

pub fn byte_token(byte: u8) -> u32 {
    FIRST_BYTE + u32::from(byte)
}

#[derive(Clone, Copy)]
pub struct Model<'a> {
    pub fixture: &'a str,
    pub template: &'a str,
    /// Tokens beyond the bytes.
    pub words: &'a [&'a str],
}

impl Default for Model<'_> {
    fn default() -> Self {
        Self { fixture: "llama", template: PLAIN_TEMPLATE, words: &[] }
    }
}

impl Model<'_> {
    pub fn write(self, path: &Path) {
        let source = format!("{}/../../testdata/fixtures/{}.gguf", env!("CARGO_MANIFEST_DIR"), self.fixture);
        let file = Gguf::open(source).unwrap();
        let (mut metadata, mut tensors) = (file.metadata().clone(), file.tensors().to_vec());

        let (normal, control, byte) = (1, 3, 6);
        let mut entries = Vec::from(["<unk>", "<s>", "</s>"].map(|name| (name.to_owned(), control)));
        entries.extend((0..256).map(|code| (format!("<0x{code:02X}>"), byte)));
        entries.extend(self.words.iter().chain(&["▁"]).map(|word| (word.replace(' ', "▁"), normal)));
        let (tokens, kinds): (Vec<String>, Vec<i32>) = entries.into_iter().unzip();

        let mut random = fastrand::Rng::with_seed(0);
        for tensor in
            tensors.iter_mut().filter(|t| ["token_embd.weight", "output.weight"].contains(&&*t.name))
        {
            let (old, width) = (tensor.to_f32(), tensor.shape[1]);
            let values: Vec<_> = (0..tokens.len() * width).map(|_| old[random.usize(..old.len())]).collect();
            *tensor = Tensor::from_f32(&tensor.name, [tokens.len(), width], tensor.block_type, &values);
        }
        metadata.remove("llama.vocab_size");
        metadata.remove("tokenizer.ggml.scores");
        metadata.insert("tokenizer.ggml.model", "llama");
        metadata.insert("tokenizer.ggml.tokens", tokens);
        metadata.insert("tokenizer.ggml.token_type", kinds);
        metadata.insert("tokenizer.ggml.bos_token_id", 1u32);
        metadata.insert("tokenizer.ggml.eos_token_id", END);
        metadata.insert("tokenizer.ggml.add_space_prefix", false);
        metadata.insert("tokenizer.chat_template", self.template);
        dacapo_gguf::write(path, &metadata, &tensors).unwrap();
    }

    /// The fields that make the model say its words in order, and end.
    pub fn script(self) -> Value {
        saying((FIRST_WORD..).take(self.words.len()))
    }
}

/// Each of these distinct tokens is favoured over the next, until it has been said.
pub fn saying(tokens: impl IntoIterator<Item = u32>) -> Value {
    let biases: Vec<_> = tokens.into_iter().chain([END]).zip((1..=19).rev().map(|rank| 50 * rank)).collect();
    json!({"logit_bias": biases, "presence_penalty": 1000, "repeat_last_n": biases.len(), "temperature": 0})
}
