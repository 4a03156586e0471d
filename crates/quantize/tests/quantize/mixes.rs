use dacapo_gguf::{BlockType, Gguf, Metadata, Tensor};
use dacapo_quantize::{Options, Recipe};

const ROLES: [&str; 5] = ["attn_q", "attn_v", "attn_output", "ffn_down", "ffn_gate_inp"];

/// 16 layers, and a head that is the embedding.
fn model(columns: usize) -> Gguf {
    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", "any");
    for (key, count) in [("block_count", 16_u32), ("attention.head_count", 8), ("attention.head_count_kv", 2)]
    {
        metadata.insert(format!("any.{key}"), count);
    }
    let names = (0..16)
        .flat_map(|layer| ROLES.map(|role| format!("blk.{layer}.{role}")))
        .chain(["token_embd".into()]);
    let matrix = |name| {
        Tensor::from_f32(format!("{name}.weight"), [2, columns], BlockType::F16, &vec![0.0; 2 * columns])
    };
    Gguf::new(metadata, names.map(matrix).collect())
}

/// For each role, the bits in each layer.
fn bits(mix: &str, options: &Options) -> String {
    let model = model(256);
    let recipe = Recipe::new(&model, mix.parse().unwrap(), options).unwrap();
    let of_role = |role: &str| -> String {
        let chosen = recipe.choices.iter().filter(|choice| choice.source.name.contains(role));
        chosen.map(|choice| &choice.block_type.name()[1..2]).collect()
    };
    ["attn_v", "attn_output", "ffn_down", "token_embd"].map(of_role).join(" ")
}

#[test]
fn mixes_widen_what_llama_cpp_widens() {
    for (mix, expected) in [
        ("q4_k", "6644644644644666 4444444444444444 6644644644644666 6"),
        ("Q4_K_S", "5555444444444444 4444444444444444 5544444444444444 6"),
        ("12", "5544444444444444 4444444444444444 5444444444444444 6"),
        ("Q2_K", "4444444444444444 3333333333333333 3333333333333333 6"),
        ("Q8_0", "8888888888888888 8888888888888888 8888888888888888 8"),
    ] {
        assert_eq!(bits(mix, &Options::default()), expected, "{mix}");
    }
}

#[test]
fn flags_overrule_the_mix() {
    let overrides = [r"\.[01]\.attn_v=q8_0", "attn_v=Q2_K"].map(|text| text.parse().unwrap()).into();
    let options = Options { pure: true, overrides, head_type: Some(BlockType::Q5K), ..Options::default() };
    assert_eq!(bits("Q4_K_M", &options), "8822222222222222 4444444444444444 4444444444444444 5");
}

#[test]
fn rows_that_do_not_divide_fall_back_and_routers_stay() {
    for (mix, columns, expected) in [
        ("Q3_K_S", 96, "q4_0"),
        ("Q4_K", 96, "q5_0"),
        ("Q5_K", 96, "q5_1"),
        ("Q6_K", 96, "q8_0"),
        ("Q4_K", 40, "f16"),
    ] {
        let model = model(columns);
        let recipe = Recipe::new(&model, mix.parse().unwrap(), &Options::default()).unwrap();
        assert_eq!([0, 4].map(|role| recipe.choices[role].block_type.name()), [expected, "f16"], "{mix}");
    }
}
