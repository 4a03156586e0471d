//! What Ollama's Gemma files leave out or state wrongly.

use super::Draft;

/// The depths of the published Gemma 3 models, which is all that tells them apart.
const BLOCKS_OF_1B: usize = 26;
const BLOCKS_OF_LARGER: [usize; 3] = [34, 48, 62];
/// Those from 4B up reach this context by linear RoPE scaling.
const SCALED_CONTEXT: usize = 131_072;

/// Gemma 3's turns. It has no system role, so a system prompt opens the first turn.
const TEMPLATE: &str = concat!(
    "{{ bos_token }}{% for message in messages %}",
    "{% if loop.first or loop.previtem.role != 'system' %}",
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}{{ '\\n' }}{% endif %}",
    "{{ message.content | trim }}",
    "{{ '\\n\\n' if message.role == 'system' and not loop.last else '<end_of_turn>\\n' }}",
    "{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}",
);

pub fn repair(draft: &mut Draft) {
    match draft.architecture.as_str() {
        "gemma" | "gemma2" => {}
        "gemma3" => {
            if is_gemma3_from_ollama(draft) {
                fill_in_gemma3(draft);
            }
            trim_vocabulary(draft, "token_embd.weight");
        }
        "gemma3n" => {
            name_tokenizer(draft, "gpt2");
            trim_vocabulary(draft, "per_layer_token_embd.weight");
        }
        "gemma4" => name_tokenizer(draft, "llama"),
        _ => return,
    }
    // Unlike SentencePiece by default, Gemma's tokenizer puts no space before a text.
    if draft.tokenizer::<bool>("add_space_prefix").is_none() && draft.tokens().contains(&"<start_of_turn>") {
        draft.set_tokenizer("add_space_prefix", false);
    }
}

fn is_gemma3_from_ollama(draft: &Draft) -> bool {
    let keys = ["mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"];
    !draft.has("attention.layer_norm_rms_epsilon")
        || keys.into_iter().any(|key| draft.has(key))
        || ["add_padding_token", "add_unknown_token"].iter().any(|key| draft.tokenizer::<bool>(key).is_some())
        || draft.tensors.iter().any(|tensor| tensor.name.starts_with("v.") || tensor.name.starts_with("mm."))
}

fn fill_in_gemma3(draft: &mut Draft) {
    let blocks = draft.get("block_count").unwrap_or(0);
    draft.set_if_absent("attention.layer_norm_rms_epsilon", 1e-6_f32);
    if !draft.has("rope.global.freq_base") {
        draft.set_if_absent("rope.freq_base", 1e6_f32);
    }
    // Early files of the larger models state a short context.
    if draft.get("context_length") >= Some(SCALED_CONTEXT) || BLOCKS_OF_LARGER.contains(&blocks) {
        draft.set_if_absent("rope.scaling.factor", 8_f32);
    }
    // An early converter gave the 1B model Gemma 2's cap, which it was not trained with.
    if blocks == BLOCKS_OF_1B
        && draft.has("rope.global.freq_base")
        && draft.get("final_logit_softcapping") == Some(30_f32)
    {
        draft.remove("final_logit_softcapping");
    }
    if !draft.metadata.contains("tokenizer.chat_template") {
        draft.metadata.insert("tokenizer.chat_template", TEMPLATE);
    }
}

/// The tokenizer merges characters, by rank if the file lists merges and otherwise by score, although the
/// file calls it `misnomer`.
fn name_tokenizer(draft: &mut Draft, misnomer: &str) {
    if draft.tokenizer("model") == Some(misnomer) {
        let is_ranked = draft.metadata.contains("tokenizer.ggml.merges");
        draft.set_tokenizer("model", if is_ranked { "gemma4" } else { "llama" });
    }
}

/// Drops the image and audio tokens at the end of the vocabulary, for which `table` has no rows.
fn trim_vocabulary(draft: &mut Draft, table: &str) {
    let table = draft.tensors.iter().find(|tensor| tensor.name == table);
    let Some(&[count @ (1..), _]) = table.map(|table| &table.shape[..]) else { return };
    for tensor in &mut draft.tensors {
        if let ("token_embd.weight" | "output.weight", &[rows, width]) = (&*tensor.name, &tensor.shape[..])
            && rows > count
        {
            tensor.data = tensor.data.slice(0..count * tensor.block_type.bytes_for(width));
            tensor.shape[0] = count;
        }
    }
    let tokens = draft.tokens();
    if tokens.len() > count {
        let kept = dacapo_gguf::Value::from(tokens[..count].to_vec());
        draft.set_tokenizer("tokens", kept);
        if let Some(scores) = draft.tokenizer::<Vec<f32>>("scores") {
            draft.set_tokenizer("scores", Vec::from_iter(scores.into_iter().take(count)));
        }
        if let Some(types) = draft.tokenizer::<Vec<i32>>("token_type") {
            draft.set_tokenizer("token_type", Vec::from_iter(types.into_iter().take(count)));
        }
    }
}
