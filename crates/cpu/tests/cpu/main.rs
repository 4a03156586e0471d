//! The CPU back end against llama.cpp's logits and the reference, for each instruction set here.

mod allocations;
mod delta_net;
mod gemm;
mod models;
mod ops;
mod splits;
mod training;

use dacapo_cpu::{Cpu, INSTRUCTION_SET_VARIABLE};
use dacapo_gguf::{BlockType, Tensor};
use dacapo_graph::Weight;

/// Or only the one that the environment names.
fn each_instruction_set(threads: usize) -> impl Iterator<Item = Cpu> {
    let all = || Cpu::instruction_sets().into_iter().map(String::from).collect();
    let names: Vec<_> = std::env::var(INSTRUCTION_SET_VARIABLE).map_or_else(|_| all(), |name| vec![name]);
    names.into_iter().map(move |name| Cpu::with_instruction_set(Some(threads), &name).unwrap())
}

/// Uniform in (-1, 1).
fn random_weight(seed: u64, block_type: BlockType, shape: &[usize]) -> Weight {
    let mut random = fastrand::Rng::with_seed(seed);
    let values: Vec<_> = (0..shape.iter().product()).map(|_| random.f32() * 2.0 - 1.0).collect();
    Weight::new(&Tensor::from_f32("random", shape, block_type, &values))
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn wrong_settings_name_their_remedy() {
    let message = |threads, name| Cpu::with_instruction_set(threads, name).err().unwrap().to_string();
    assert!(message(None, "mmx").contains("set DACAPO_CPU_ISA to "));
    assert!(message(Some(0), "portable").contains("-t from 1"));
    assert!(message(Some(1 << 40), "portable").contains("-t from 1"));
}
