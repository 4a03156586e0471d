use std::sync::Arc;

use dacapo_conformance::{Script, nmse};
use dacapo_gguf::{BlockType, Tensor};
use dacapo_graph::{Builder, Graph, Reference, Weight};

use crate::{bits, each_instruction_set, random_weight};

const COLUMNS: usize = 512;

fn gemm(inputs: &Weight, weight: &Weight) -> Arc<Graph> {
    let builder = Builder::default();
    Arc::new(builder.finish(builder.lookup(inputs).matmul(weight)).unwrap())
}

/// Checks every row of the table against the reference, and that batching changes no bit.
fn check(graph: &Arc<Graph>, block_type: BlockType) {
    let tokens: Vec<_> = (0..graph.token_limit() as u32).collect();
    let want = Script::whole(&tokens).logits(&Reference, graph).unwrap();
    let limit = if block_type.block_len() == 1 { 1e-10 } else { 2e-4 };
    for cpu in each_instruction_set(3) {
        let whole = Script::whole(&tokens).logits(&cpu, graph).unwrap();
        assert!(nmse(&whole, &want) < limit, "{block_type}: {}", nmse(&whole, &want));
        for script in [Script::token_by_token(&tokens), Script::uneven(&tokens)] {
            assert_eq!(bits(&script.logits(&cpu, graph).unwrap()), bits(&whole), "{block_type}");
        }
    }
}

#[test]
fn tied_and_expert_gemms_match_the_reference_at_ragged_sizes() {
    for block_type in BlockType::ALL {
        let table = random_weight(1, block_type, &[150, COLUMNS]);
        check(&gemm(&table, &table), block_type);

        let builder = Builder::default();
        let x = builder.lookup(&table);
        let experts = x.matmul(&random_weight(2, BlockType::F32, &[5, COLUMNS])).top_k(3);
        let y = x.expert_matmul(&random_weight(3, block_type, &[5, 37, COLUMNS]), experts);
        check(&Arc::new(builder.finish(y).unwrap()), block_type);
    }
}

/// The largest levels, with signs that agree or alternate, are the worst case for 16-bit sums.
#[test]
fn extreme_levels_do_not_overflow() {
    let signs = |row: usize, column: usize| if (column >> (row / 2) & 1) == row % 2 { 1.0 } else { -1.0 };
    let values: Vec<f32> = (0..24 * COLUMNS).map(|i| signs(i / COLUMNS, i % COLUMNS)).collect();
    let matrix = |block_type| Weight::new(&Tensor::from_f32("signs", [24, COLUMNS], block_type, &values));
    for block_type in BlockType::ALL {
        check(&gemm(&matrix(BlockType::F32), &matrix(block_type)), block_type);
    }
}

#[test]
fn quantizing_hides_no_nan() {
    let mut values = [1.0; COLUMNS];
    values[77] = f32::NAN;
    let inputs = Weight::new(&Tensor::from_f32("inputs", [1, COLUMNS], BlockType::F32, &values));
    for block_type in BlockType::ALL {
        let graph = gemm(&inputs, &random_weight(4, block_type, &[3, COLUMNS]));
        for cpu in each_instruction_set(1) {
            let logits = Script::whole(&[0]).logits(&cpu, &graph).unwrap();
            assert!(logits.iter().all(|logit| logit.is_nan()), "{block_type}");
        }
    }
}
