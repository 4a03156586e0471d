//! A case for each gradient rule: a learned input, the operation, a head and the loss.

mod experts;
mod mixers;

use std::sync::Arc;

use dacapo_gguf::BlockType::{self, F16, F32, Q4K};

use super::inputs::Inputs;
use super::rowwise::rope;
use super::{Check, Verdict, limit};
use crate::differences::gradient_error;
use crate::update::update_error;
use dacapo_graph::{Binary, Example, OutProdBackend, Pairing, Result, Tensor, Unary, Weight, WeightId};

const VOCABULARY: usize = 50;
const OPTIMIZER: &str = "OPT_STEP_ADAMW";
const LEARNED: &str = "learned";

pub struct Gradient {
    op: &'static str,
    params: String,
    /// The lengths of the sequences in the step.
    lengths: Vec<usize>,
    limit: f64,
    describe: Box<dyn Fn(&Inputs) -> Tensor<'_> + Send + Sync>,
}

fn case(
    op: &'static str,
    params: impl Into<String>,
    describe: impl Fn(&Inputs) -> Tensor<'_> + Send + Sync + 'static,
) -> Gradient {
    Gradient {
        op,
        params: params.into(),
        lengths: vec![21, 1, 13],
        limit: limit::CHAINED_GEMMS,
        describe: Box::new(describe),
    }
}

fn parameter(inputs: &Inputs, rows: usize, columns: usize) -> Weight {
    parameters(inputs, [1, rows, columns])
}

fn parameters(inputs: &Inputs, shape: [usize; 3]) -> Weight {
    let mut weight = inputs.weight(F32, shape);
    weight.name = LEARNED.into();
    weight
}

/// Values of about one that depend on a parameter.
fn learned(inputs: &Inputs, heads: usize, dim: usize) -> Tensor<'_> {
    inputs.row(24).matmul(&parameter(inputs, heads * dim, 24)).split_heads(heads)
}

pub fn tests() -> Vec<Gradient> {
    let mut cases = vec![
        case("CROSS_ENTROPY_LOSS", "cap=none", |inputs| learned(inputs, 1, VOCABULARY)),
        case("CROSS_ENTROPY_LOSS", "cap=2", |inputs| (learned(inputs, 1, VOCABULARY) * 3.0).cap(2.0)),
        Gradient {
            lengths: vec![40; 7],
            ..case("CROSS_ENTROPY_LOSS", "chunks", |inputs| {
                inputs.linear(learned(inputs, 1, 32), F16, VOCABULARY) * 0.5 + inputs.constant(VOCABULARY)
            })
        },
        case("SOFT_MAX", "ne=[20,3]", |inputs| learned(inputs, 3, 20).softmax() * 5.0),
        case("MUL_MAT", "n_heads=3,m=40,k=96", |inputs| inputs.linear(learned(inputs, 3, 96), F16, 40)),
        case(OPTIMIZER, "ne=[24,50]", |inputs| learned(inputs, 1, VOCABULARY)),
        case("RESHAPE", "ne=[20,3]", |inputs| learned(inputs, 3, 20) * inputs.constant(20)),
        case("SLICE", "ne=[20,3],range=5..13", |inputs| learned(inputs, 3, 20).slice(5..13)),
        case("CONCAT", "ne=[20,3],other=[7,3]", |inputs| {
            learned(inputs, 3, 20).concat(learned(inputs, 3, 7))
        }),
        case("SUM_ROWS", "ne=[12,5]", |inputs| learned(inputs, 5, 12).sum()),
        case("RMS_NORM", "ne=[96,1],eps=1e-6", |inputs| inputs.norm(learned(inputs, 1, 96))),
        case("RMS_NORM", "ne=[8,5],eps=0.5", |inputs| learned(inputs, 5, 8).rms_norm(0.5)),
        case("SQRT", "ne=[20,3]", |inputs| learned(inputs, 3, 20).softplus().sqrt()),
        // A value that rounding or the differences carry across the floor counts as an error.
        Gradient {
            limit: 3e-3,
            ..case("CLAMP", "ne=[20,3]", |inputs| learned(inputs, 3, 20).at_least(-0.3))
        },
        Gradient {
            limit: 3e-3,
            ..case("CLAMP", "ne=[20,3],ceiling", |inputs| learned(inputs, 3, 20).at_most(0.3))
        },
        case("HADAMARD", "ne=[32,3]", |inputs| learned(inputs, 3, 32).hadamard(16)),
        case("LOG", "ne=[20,3]", |inputs| (learned(inputs, 3, 20).sigmoid() + 0.5).log()),
    ];
    let affine = Unary::Affine { scale: -1.5, offset: 0.25 };
    for function in
        [affine, Unary::Cap(0.7), Unary::Gelu, Unary::GeluErf, Unary::Sigmoid, Unary::Silu, Unary::Softplus]
    {
        let op = dacapo_graph::Op::Unary(function).name();
        cases.push(case(op, "ne=[20,3]", move |inputs| (learned(inputs, 3, 20) * 2.0).unary(function)));
    }
    for function in [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div] {
        cases.extend([(3, 20), (1, 20), (3, 1), (1, 1)].map(|(heads, dim)| {
            let params = format!("ne=[20,3],other=[{dim},{heads}]");
            case(dacapo_graph::Op::Binary(function).name(), params, move |inputs| {
                learned(inputs, 3, 20).binary(function, learned(inputs, heads, dim).sigmoid() + 0.5)
            })
        }));
    }
    for pairing in [Pairing::Adjacent, Pairing::Halves] {
        let params = format!("ne=[40,2],start=8,n_dims=24,pairing={pairing:?}");
        cases.push(case("ROPE", params, move |inputs| {
            learned(inputs, 2, 40).rope(&rope(pairing, 8, 24, 1.3))
        }));
    }
    cases.extend(BlockType::ALL.map(|stored| {
        let columns = if stored.block_len() == 256 { 512 } else { 3 * stored.block_len().max(32) };
        case("MUL_MAT", format!("type_a={stored},m=83,k={columns}"), move |inputs| {
            inputs.linear(learned(inputs, 1, columns), stored, 83)
        })
    }));
    cases.extend(adapters());
    cases.extend(mixers::tests());
    cases.extend(experts::tests());
    cases
}

fn adapted<'g>(inputs: &'g Inputs, x: Tensor<'g>, stored: BlockType, b: Weight) -> Tensor<'g> {
    inputs.linear(x, stored, b.rows) + x.matmul(&parameter(inputs, b.columns, x.width())).matmul(&b)
}

fn adapters() -> Vec<Gradient> {
    let mut cases = Vec::from([5, 40, 64, 70].map(|rank| {
        case("MUL_MAT", format!("adapted,m=150,k=200,rank={rank}"), move |inputs| {
            adapted(inputs, inputs.norm(learned(inputs, 1, 200)), F16, parameter(inputs, 150, rank))
        })
    }));
    // Every fine-tuning run starts with one of an adapter's matrices at zero.
    cases.push(case("MUL_MAT", "adapted,m=150,k=200,rank=16,b=0", |inputs| {
        let zeros = Weight::of_floats(LEARNED, [1, 150, 16], &[0.0; 150 * 16]);
        adapted(inputs, learned(inputs, 1, 200), F16, zeros)
    }));
    cases.push(case("MUL_MAT", "adapted,m=150,k=200,rank=16,x=1e7", |inputs| {
        adapted(inputs, learned(inputs, 1, 200) * 1e7, F16, parameter(inputs, 150, 16)) * 1e-7
    }));
    // Wide enough that a GPU's blocks share a tile's columns.
    cases.extend([vec![21, 1, 13], vec![240, 9]].map(|lengths| {
        let gated = case("MUL_MAT", "adapted,gated,m=3072,k=256,rank=16", |inputs| {
            let x = inputs.norm(learned(inputs, 1, 256));
            let [gate, up] = [Q4K, F16].map(|stored| adapted(inputs, x, stored, parameter(inputs, 3072, 16)));
            adapted(inputs, gate.silu() * up, Q4K, parameter(inputs, 256, 16)) + inputs.linear(x, F16, 256)
        });
        Gradient { lengths, ..gated }
    }));
    cases
}

impl Check for Gradient {
    fn is_training(&self) -> bool {
        true
    }

    fn op(&self) -> &'static str {
        self.op
    }

    fn params(&self) -> String {
        format!("{},n={:?}", self.params, self.lengths).replace(' ', "")
    }

    fn is_small(&self) -> bool {
        self.lengths.iter().all(|&len| len < 80)
    }

    fn test(&self, backend: &dyn OutProdBackend) -> Result<Verdict> {
        let inputs = Inputs::new(VOCABULARY);
        let out = (self.describe)(&inputs).merge_heads();
        let logits = if out.width() == VOCABULARY { out } else { inputs.linear(out, F16, VOCABULARY) };
        let graph = inputs.builder.finish(logits)?;
        let is_learned = |(id, weight): (usize, &Weight)| (weight.name == LEARNED).then_some(WeightId(id));
        let parameters = graph.weights.iter().enumerate().filter_map(is_learned).collect();

        let mut rng = fastrand::Rng::with_seed(3);
        let mut example = |&len: &usize| {
            let tokens: Vec<_> = (0..=len).map(|_| rng.u32(..VOCABULARY as u32)).collect();
            Example::new(&tokens, |index| index % 7 != 3)
        };
        let examples: Vec<_> = self.lengths.iter().map(&mut example).collect();
        let error = if self.op == OPTIMIZER { update_error } else { gradient_error };
        // Some cases recompute their layer.
        let nmse =
            error(backend, Arc::new(graph.for_training(parameters, self.lengths.len() % 2)?), &examples)?;
        Ok(Verdict { nmse, limit: self.limit, tokens: None })
    }
}
