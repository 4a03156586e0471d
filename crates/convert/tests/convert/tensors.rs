use dacapo_convert::{INDEX_FILE, OutType};
use dacapo_gguf::{BlockType, Tensor};
use serde_json::json;

use crate::{Checkpoint, named};

#[test]
fn matrices_get_the_type_asked_for_and_vectors_stay_exact() {
    let checkpoint = Checkpoint::new();
    let mut source = checkpoint.tensors();
    for out_type in OutType::ALL {
        let model = checkpoint.convert_to(out_type).unwrap();
        assert_eq!(model.tensors().len(), source.len());
        for (from, to, block_type) in [
            ("v_proj.weight", "blk.0.attn_v.weight", out_type.name().parse().unwrap()),
            ("model.norm.weight", "output_norm.weight", BlockType::F32),
        ] {
            let from = named(&mut source, from);
            assert_eq!(
                model.tensor(to),
                Some(&Tensor::from_f32(to, &from.shape[..], block_type, &from.to_f32()))
            );
        }
    }
}

#[test]
fn each_head_of_a_llama_query_has_its_halves_interleaved() {
    let checkpoint = Checkpoint::new();
    let before = named(&mut checkpoint.tensors(), "q_proj.weight").to_f32();
    let after = checkpoint.convert().tensor("blk.0.attn_q.weight").unwrap().to_f32();
    for (row, source) in [(0, 0), (1, 16), (2, 1), (31, 31), (32, 32), (33, 48), (62, 47)] {
        assert_eq!(after[row * 32..][..32], before[source * 32..][..32]);
    }
}

#[test]
fn a_large_tensor_with_ragged_rows_streams_through_unchanged() {
    let (shape, name) = ([250_001, 35], "blk.0.ffn_down.weight");
    let values: Vec<_> = (0..shape[0] * shape[1]).map(|index| (index % 2039) as f32).collect();
    let checkpoint = Checkpoint::new();
    checkpoint.edit_tensors(|tensors| {
        let down = named(tensors, "down_proj.weight");
        *down = Tensor::from_f32(&down.name, shape, BlockType::F32, &values);
    });
    let model = checkpoint.convert_to(OutType::Q8_0).unwrap();
    assert!(model.tensor(name) == Some(&Tensor::from_f32(name, shape, BlockType::F16, &values)));
}

#[test]
fn the_layout_of_the_checkpoint_makes_no_difference() {
    let expected = Checkpoint::new().convert();
    assert_eq!(Checkpoint::new().remove(INDEX_FILE).convert().tensors(), expected.tensors());

    for prefix in ["language_model.model.", "model.language_model."] {
        let checkpoint = Checkpoint::new();
        let wrapper = json!({"model_type": "wrapper", "text_config": checkpoint.json("config.json")});
        checkpoint.write("config.json", wrapper.to_string()).edit_tensors(|tensors| {
            for tensor in tensors.iter_mut() {
                let name = tensor.name.replacen("model.", prefix, 1);
                *tensor = Tensor::from_f32(name, &tensor.shape[..], BlockType::F32, &tensor.to_f32());
            }
            let embedding = named(tensors, "embed_tokens.weight").clone();
            for name in ["model.vision_tower.embed_tokens.weight", "mtp.fc.weight", "lm_head.weight"] {
                tensors.push(Tensor { name: name.into(), ..embedding.clone() });
            }
        });
        let model = checkpoint.convert();
        assert_eq!((model.metadata(), model.tensors()), (expected.metadata(), expected.tensors()));
    }
}

#[test]
fn old_and_new_spellings_of_rope_agree() {
    let old =
        json!({"rope_parameters": null, "rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 4}});
    let new = json!({"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}});
    for keys in [old, new] {
        let model = Checkpoint::new().set("config.json", keys).convert();
        let number = |key: &str| model.metadata().require::<f32>(&format!("llama.rope.{key}")).unwrap();
        let numbers = ["freq_base", "scaling.factor", "scaling.original_context_length"].map(number);
        assert_eq!(numbers, [500.0, 4.0, 512.0]);
    }
}
