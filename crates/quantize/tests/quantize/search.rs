use dacapo_gguf::{BlockType, Tensor};

use crate::random;

fn searched_types() -> impl Iterator<Item = BlockType> {
    BlockType::ALL.into_iter().filter(|block_type| block_type.scheme().is_some())
}

fn searched(block_type: BlockType, values: &[f32], importance: Option<&[f32]>) -> Vec<f32> {
    let (mut blocks, mut decoded) = (vec![0xff; block_type.bytes_for(values.len())], values.to_vec());
    dacapo_quantize::encode(block_type, values, importance, &mut blocks);
    block_type.decode(&blocks, &mut decoded);
    decoded
}

fn error(values: &[f32], decoded: &[f32], importance: &[f32]) -> f32 {
    values
        .iter()
        .zip(decoded)
        .zip(importance.iter().cycle())
        .map(|((a, b), weight)| weight * (a - b).powi(2))
        .sum()
}

#[test]
fn searching_beats_rounding_and_importance_beats_both() {
    let values = random(1, 8192);
    let importance: Vec<_> = random(2, values.len()).into_iter().map(|x| (1.5 * x).exp()).collect();
    assert_eq!(searched_types().count(), 9);
    for block_type in searched_types() {
        let rounded = Tensor::from_f32("", [values.len()], block_type, &values).to_f32();
        let [plain, guided] = [None, Some(&importance[..])].map(|given| searched(block_type, &values, given));
        let gain = error(&values, &plain, &[1.0]) / error(&values, &rounded, &[1.0]);
        let further = error(&values, &guided, &importance) / error(&values, &plain, &importance);
        assert!(gain < 0.95 && further < 0.8, "{block_type}: {gain} and {further}");
    }
}

#[test]
fn odd_blocks_survive() {
    let mut lone = vec![0.0; 256];
    lone[77] = -3.0;
    let scaled = |scale: f32, shift: f32| random(3, 256).iter().map(|x| scale * x + shift).collect();
    let blocks = [
        vec![0.0; 256],
        vec![0.75; 256],
        vec![-0.75; 256],
        lone,
        scaled(1e4, 0.0),
        scaled(0.1, 5.0),
        scaled(1e-30, 0.0),
    ];
    for block_type in searched_types() {
        for (index, values) in blocks.iter().enumerate() {
            let lost = error(values, &searched(block_type, values, None), &[1.0]);
            assert!(lost <= 0.1 * error(values, &[0.0; 256], &[1.0]), "{block_type}, block {index}: {lost}");
        }
    }
}
