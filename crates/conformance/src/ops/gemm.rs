//! Cases for GEMM, GEMV and MoE: weights of `m` rows and `k` columns, times `n` tokens.

use dacapo_gguf::BlockType::{
    self, BF16, F8E4M3, F16, F32, MXFP4, NVFP4, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0,
};

use super::case::Case;
use super::feed::Feed;
use super::limit::{CHAINED_GEMMS, GEMM};
use super::rowwise::HUGE;
use dacapo_graph::{Op, Unary, Weight};

pub fn tests() -> Vec<Case> {
    [plain(), fused(), per_head(), expert_gemms(), extreme_inputs()].into_iter().flatten().collect()
}

pub fn benchmarks() -> Vec<Case> {
    let mut cases = Vec::new();
    for tokens in [1, 2, 4, 8, 32, 512, 2048] {
        let feed = || Feed::steps(&[tokens]);
        let types = if matches!(tokens, 1 | 512) { &BlockType::ALL[..] } else { &[F16, Q8_0, Q4K, Q6K] };
        cases.extend(types.iter().map(|&stored| gemm(stored, [1, 4096, 14336], feed())));
        cases.push(gemm(Q4K, [1, 14336, 4096], feed()));
        cases.push(Experts { count: 128, used: 8, ..FEW }.gemm(Q4K, [768, 2048], feed()));
    }
    cases
}

/// Columns that fill an odd number of blocks, so never a multiple of 256 unless blocks are.
fn ragged(stored: BlockType) -> usize {
    match stored.block_len() {
        len @ 128.. => 3 * len,
        64 => 320,
        _ => 352,
    }
}

fn plain() -> Vec<Case> {
    let mut cases = Vec::new();
    for stored in BlockType::ALL {
        cases.push(gemm(stored, [1, 43, ragged(stored)], Feed::brief()));
        cases.push(gemm(stored, [1, 333, 1280 + ragged(stored)], Feed::every_size()));
        // Large enough that a GPU takes the tiles of real models.
        cases.push(gemm(stored, [1, 4096, 1024], Feed::steps(&[1, 24, 512])));
    }
    let narrow = [
        (F32, 4, 4),
        (F32, 16, 4),
        (F16, 4, 32),
        (F16, 19, 40),
        (F32, 1, 2048),
        (Q8_0, 17, 32),
        (Q4K, 5, 256),
    ];
    cases.extend(narrow.map(|(stored, m, k)| gemm(stored, [1, m, k], Feed::steps(&[8, 33]).sequences(2))));
    cases.extend([
        gemm(F32, [1, 4, 4], Feed::few()),
        gemm(Q5_0, [1, 40, 96], Feed::every_size()),
        gemm(Q4K, [1, 4096, 4096], Feed::every_size()),
        gemm(Q6K, [1, 4096, 14336], Feed::steps(&[1, 8, 100])),
        gemm(Q4K, [1, 5120, 17408], Feed::steps(&[1, 4, 33])),
        // Too wide for a GPU to keep the input in shared memory.
        gemm(Q4K, [1, 90, 16896], Feed::steps(&[5])),
        gemm(Q5_0, [1, 4864, 896], Feed::prompt(512)),
        gemm(Q8_0, [1, 2816, 2112], Feed::prompt(300)),
        gemm(F16, [1, 1536, 576], Feed::prompt(2048)),
        gemm(F32, [1, 256, 2048], Feed::prompt(512)),
        gemm(Q6K, [1, 151_936, 1024], Feed::steps(&[1, 3, 9])),
    ]);
    cases
}

fn gemm(stored: BlockType, [heads, m, k]: [usize; 3], feed: Feed) -> Case {
    let batch = if heads > 1 { format!(",bs={heads}") } else { String::new() };
    let params = format!("type_a={stored},m={m},k={k}{batch}");
    Case::new("MUL_MAT", params, feed, heads * m * k, GEMM, move |inputs| {
        inputs.linear(inputs.heads(heads, k), stored, m)
    })
}

/// GEMMs of one input with a LoRA adapter each, given their rows and its rank.
fn adapted(sizes: [(usize, usize); 2], k: usize, feed: Feed) -> Case {
    let params = format!("fused=adapters,m_rank={sizes:?},k={k}").replace(' ', "");
    let work = sizes.iter().map(|(m, rank)| m * k + rank * (m + k)).sum();
    Case::new("MUL_MAT", params, feed, work, CHAINED_GEMMS, move |inputs| {
        let x = inputs.row(k);
        let [first, second] = sizes
            .map(|(m, rank)| inputs.linear(x, Q4K, m) + inputs.linear(inputs.linear(x, F32, rank), F16, m));
        first.concat(second)
    })
}

fn per_head() -> Vec<Case> {
    vec![
        gemm(F16, [2, 40, 32], Feed::brief()),
        gemm(Q8_0, [3, 19, 96], Feed::brief()),
        gemm(Q4K, [3, 48, 256], Feed::brief()),
        gemm(Q5_0, [20, 512, 192], Feed::steps(&[1, 4, 100])),
        gemm(Q4K, [20, 256, 512], Feed::steps(&[1, 8, 300])),
    ]
}

/// The patterns that back ends fuse into one task.
fn fused() -> Vec<Case> {
    let mut cases = vec![
        siblings([(Q4K, 96), (Q4K, 32), (Q6K, 32)], 256, Feed::brief()),
        siblings([(Q5_0, 70), (F16, 6), (Q8_0, 35)], 160, Feed::brief()),
        siblings([(Q5K, 64), (BF16, 33), (F32, 1)], 256, Feed::brief()),
        siblings([(Q4K, 4096), (Q4K, 1024), (Q6K, 1024)], 2560, Feed::steps(&[1, 2, 7, 300])),
        mlp(Unary::Silu, [F16, F16, F16], [96, 32], 1.0, Feed::every_size()),
        mlp(Unary::Gelu, [Q8_0, Q8_0, Q8_0], [160, 96], 1.0, Feed::brief()),
        mlp(Unary::Silu, [Q4_1, Q5_1, Q4_0], [96, 160], 1.0, Feed::brief()),
        mlp(Unary::Silu, [NVFP4, NVFP4, F8E4M3], [96, 128], 1.0, Feed::brief()),
        mlp(Unary::Gelu, [Q4K, Q6K, Q5_0], [96, 256], HUGE, Feed::brief()),
        mlp(Unary::Silu, [Q4K, Q4K, Q6K], [9728, 2560], 1.0, Feed::steps(&[1, 3, 8, 100])),
        mlp(Unary::Gelu, [Q4K, Q4K, Q8_0], [2112, 2816], HUGE, Feed::prompt(512)),
        biased_mlps(Unary::Gelu, F16, [192, 48], Feed::brief()),
        biased_mlps(Unary::GeluErf, Q8_0, [128, 64], Feed::brief()),
        biased_mlps(Unary::GeluErf, F16, [80, 48], Feed::brief()),
        biased_mlps(Unary::GeluErf, F16, [3072, 768], Feed::steps(&[3, 300])),
        adapted([(150, 20), (33, 130)], 256, Feed::brief()),
        adapted([(4096, 64), (1024, 256)], 2048, Feed::steps(&[1, 7, 32, 300])),
    ];
    for (stored, m, k) in [(F16, 50, 96), (Q6K, 1003, 512)] {
        let params = format!("type_a={stored},m={m},k={k},fused=head");
        cases.push(Case::new("MUL_MAT", params, Feed::brief(), m * k, GEMM, move |inputs| {
            inputs.linear(inputs.norm(inputs.row(k)), stored, m).cap(1.5)
        }));
        // Operands fit f16, but sums and results do not.
        let params = format!("type_a={stored},m={m},k={k},scale={HUGE}");
        cases.push(Case::new("MUL_MAT", params, Feed::brief(), m * k, GEMM, move |inputs| {
            inputs.row(m) * HUGE + inputs.linear(inputs.row(k) * (0.6 * HUGE), stored, m)
        }));
    }
    cases
}

/// Two MLPs without a gate, as in an encoder.
fn biased_mlps(activation: Unary, stored: BlockType, [m, k]: [usize; 2], feed: Feed) -> Case {
    let name = Op::Unary(activation).name().to_lowercase();
    let params = format!("type_a={stored},m={m},k={k},fused=biased_{name}_mlps");
    Case::new("MUL_MAT", params, feed, 4 * m * k, CHAINED_GEMMS, move |inputs| {
        (0..2).fold(inputs.row(k), |x, _| {
            let up = inputs.linear(inputs.norm(x), stored, m) + inputs.constant(m);
            x + inputs.linear(up.unary(activation), stored, k)
        })
    })
}

/// GEMMs that share one normed input, each with a bias, as in a QKV projection.
fn siblings(parts: [(BlockType, usize); 3], k: usize, feed: Feed) -> Case {
    let (types, rows) = (parts.map(|(stored, _)| stored.name()), parts.map(|(_, m)| m));
    let params = format!("type_a=[{}],m={rows:?},k={k},fused=siblings", types.join(",")).replace(' ', "");
    Case::new("MUL_MAT", params, feed, rows.iter().sum::<usize>() * k, GEMM, move |inputs| {
        let x = inputs.norm(inputs.row(k));
        let [a, b, c] = parts.map(|(stored, m)| inputs.linear(x, stored, m) + inputs.constant(m));
        a.concat(b).concat(c)
    })
}

/// A gated MLP behind a norm, of a stream whose values reach `scale`.
fn mlp(
    activation: Unary,
    [gate, up, down]: [BlockType; 3],
    [m, k]: [usize; 2],
    scale: f32,
    feed: Feed,
) -> Case {
    let name = Op::Unary(activation).name().to_lowercase();
    let params = format!("type_a=[{gate},{up},{down}],m={m},k={k},scale={scale},fused={name}_mlp");
    Case::new("MUL_MAT", params, feed, 3 * m * k, CHAINED_GEMMS, move |inputs| {
        let stream = inputs.row(k) * scale;
        let x = inputs.norm(stream);
        let hidden = inputs.linear(x, gate, m).unary(activation) * inputs.linear(x, up, m);
        // The branch is made as large as the stream, which would otherwise hide its errors.
        stream + inputs.norm(inputs.linear(hidden, down, k)) * scale
    })
}

#[derive(Clone, Copy)]
struct Experts {
    count: usize,
    used: usize,
    /// How much all tokens agree on their experts.
    skew: f32,
    /// Whether each of a token's experts has an input of its own.
    own_inputs: bool,
}

const FEW: Experts = Experts { count: 5, used: 2, skew: 0.0, own_inputs: false };

fn expert_gemms() -> Vec<Case> {
    let of = |count, used| Experts { count, used, ..FEW };
    let mut cases: Vec<_> = (BlockType::ALL.into_iter().zip([false, true].into_iter().cycle()))
        .map(|(stored, own_inputs)| {
            Experts { own_inputs, ..FEW }.gemm(stored, [43, ragged(stored)], Feed::brief())
        })
        .collect();
    cases.extend([
        of(1, 1).gemm(F16, [32, 32], Feed::brief()),
        of(4, 4).gemm(Q8_0, [32, 64], Feed::brief()),
        of(60, 4).gemm(Q4_0, [24, 96], Feed::every_size()),
        Experts { skew: 100.0, ..of(16, 3) }.gemm(Q8_0, [40, 96], Feed::every_size()),
        Experts { skew: 1.0, ..of(256, 8) }.gemm(Q4K, [512, 2048], Feed::steps(&[1, 2, 8, 512])),
        of(8, 3).mlp(Unary::Silu, [F16, F16], [32, 32], false, Feed::every_size()),
        of(8, 3).mlp(Unary::Gelu, [Q4K, Q5_0], [64, 256], true, Feed::brief()),
        of(64, 4).mlp(Unary::Silu, [Q4K, Q6K], [1536, 2048], false, Feed::steps(&[1, 7, 100])),
        of(128, 8).mlp(Unary::Gelu, [Q4K, Q8_0], [704, 2816], true, Feed::steps(&[1, 4, 300])),
        of(12, 3).with_shared([Q4K, Q6K], [256, 512], Feed::steps(&[1, 2, 40])),
        of(32, 4).mlp(Unary::Silu, [NVFP4, NVFP4], [768, 2048], false, Feed::steps(&[1, 7, 300])),
        of(5, 2).clamped_mlp(MXFP4, [64, 96], Feed::brief()),
        of(4, 2).clamped_mlp(Q8_0, [128, 64], Feed::every_size()),
        of(32, 4).clamped_mlp(MXFP4, [2880, 2880], Feed::steps(&[1, 7, 300])),
        of(5, 2).capped_mlp(Q4_0, [64, 96], Feed::brief()),
        of(32, 8).capped_mlp(Q8_0, [1152, 2304], Feed::steps(&[1, 7, 300])),
        of(5, 2).squared_relu_mlp(Q5_0, [64, 96], Feed::brief()),
        of(4, 2).squared_relu_mlp(Q8_0, [128, 64], Feed::every_size()),
        of(32, 6).squared_relu_mlp(Q5_0, [1856, 2688], Feed::steps(&[1, 7, 300])),
    ]);
    cases
}

/// Experts with many tokens, which a GPU takes in large tiles however small the matrix is. Their f16 sums
/// must survive inputs that are tiny, and inputs that make them overflow.
fn extreme_inputs() -> Vec<Case> {
    let extreme = [(Q4K, 2e-3), (Q4_0, 2e-3), (F16, 2e-3), (Q8_0, 4e5), (Q6K, 5e5), (F16, 4e5)];
    let case = |(stored, gain): (BlockType, f32)| {
        let (m, k) = (43, 512 + ragged(stored));
        let params = format!("type_a={stored},n_mats=2,n_used=1,gain={gain},m={m},k={k}");
        Case::new("MUL_MAT_ID", params, Feed::steps(&[90]), m * k, GEMM, move |inputs| {
            let x = inputs.norm_up_to(inputs.row(k), gain);
            x.expert_matmul(&inputs.weight(stored, [2, m, k]), inputs.row(2).top_k(1))
        })
    };
    extreme.map(case).into()
}

impl Experts {
    fn gemm(self, stored: BlockType, [m, k]: [usize; 2], feed: Feed) -> Case {
        let Self { count, used, skew, own_inputs } = self;
        let shared = u8::from(!own_inputs);
        let params =
            format!("type_a={stored},n_mats={count},n_used={used},b={shared},skew={skew},m={m},k={k}");
        Case::new("MUL_MAT_ID", params, feed, used * m * k, GEMM, move |inputs| {
            let chosen = (inputs.row(count) + inputs.constant(count) * skew).top_k(used);
            let x = inputs.heads(if own_inputs { used } else { 1 }, k);
            x.expert_matmul(&inputs.weight(stored, [count, m, k]), chosen)
        })
    }

    fn params(self, stored: BlockType, [m, k]: [usize; 2], fused: &str) -> String {
        format!("type_a={stored},n_mats={},n_used={},m={m},k={k},fused={fused}", self.count, self.used)
    }

    /// A layer with biases, in which about a third of the values are clamped. A dense MLP runs beside it.
    fn clamped_mlp(self, stored: BlockType, [m, k]: [usize; 2], feed: Feed) -> Case {
        let (Self { count, used, .. }, params) = (self, self.params(stored, [m, k], "clamped_mlp"));
        Case::new("MUL_MAT_ID", params, feed, 3 * (used + 1) * m * k, CHAINED_GEMMS, move |inputs| {
            let (x, chosen) = (inputs.norm(inputs.row(k)), inputs.row(count).top_k(used));
            let routed = || {
                let biases = Weight::of_floats("biases", [1, count, m], &inputs.uniform(count * m));
                x.expert_matmul(&inputs.weight(stored, [count, m, k]), chosen) + chosen.rows_of(&biases)
            };
            let [routed, dense] =
                [[routed(), routed()], [(); 2].map(|()| inputs.linear(x, stored, m) + inputs.constant(m))]
                    .map(|[gate, up]| {
                        (gate.at_most(0.6) * 1.7).silu() * 0.8 * (up.at_least(-0.9).at_most(0.7) + 0.5)
                    });
            let routed = routed.expert_matmul(&inputs.weight(stored, [count, k, m]), chosen);
            routed.mix(inputs.row(used)) + inputs.linear(dense, stored, k)
        })
    }

    /// A layer whose gates and up projections have soft caps, and a dense MLP beside it.
    fn capped_mlp(self, stored: BlockType, [m, k]: [usize; 2], feed: Feed) -> Case {
        let (Self { count, used, .. }, params) = (self, self.params(stored, [m, k], "capped_mlp"));
        Case::new("MUL_MAT_ID", params, feed, 3 * (used + 1) * m * k, CHAINED_GEMMS, move |inputs| {
            let (x, chosen) = (inputs.norm(inputs.row(k)), inputs.row(count).top_k(used));
            let routed = [(); 2].map(|()| x.expert_matmul(&inputs.weight(stored, [count, m, k]), chosen));
            let [routed, dense] = [routed, [(); 2].map(|()| inputs.linear(x, stored, m))]
                .map(|[gate, up]| gate.cap(0.6) * gate.sigmoid() * up.cap(0.9));
            let routed = routed.expert_matmul(&inputs.weight(stored, [count, k, m]), chosen);
            routed.mix(inputs.row(used)) + inputs.linear(dense, stored, k)
        })
    }

    /// A layer without gates, and a dense MLP beside it.
    fn squared_relu_mlp(self, stored: BlockType, [m, k]: [usize; 2], feed: Feed) -> Case {
        let (Self { count, used, .. }, params) = (self, self.params(stored, [m, k], "squared_relu_mlp"));
        Case::new("MUL_MAT_ID", params, feed, 2 * (used + 1) * m * k, CHAINED_GEMMS, move |inputs| {
            let (x, chosen) = (inputs.norm(inputs.row(k)), inputs.row(count).top_k(used));
            let [routed, dense] =
                [x.expert_matmul(&inputs.weight(stored, [count, m, k]), chosen), inputs.linear(x, stored, m)]
                    .map(|up| up.at_least(0.0))
                    .map(|positive| positive * positive);
            let routed = routed.expert_matmul(&inputs.weight(stored, [count, k, m]), chosen);
            routed.mix(inputs.row(used)) + inputs.linear(dense, stored, k)
        })
    }

    /// The whole layer. If `joined`, gate and up are halves of one tensor.
    fn mlp(
        self,
        activation: Unary,
        [inward, down]: [BlockType; 2],
        [m, k]: [usize; 2],
        joined: bool,
        feed: Feed,
    ) -> Case {
        let Self { count, used, .. } = self;
        let name = Op::Unary(activation).name().to_lowercase();
        let params = format!(
            "type_a=[{inward},{down}],n_mats={count},n_used={used},joined={},m={m},k={k},fused={name}_mlp",
            u8::from(joined)
        );
        Case::new("MUL_MAT_ID", params, feed, 3 * used * m * k, CHAINED_GEMMS, move |inputs| {
            let [gate, up] = if joined {
                let both = inputs.weight(inward, [count, 2 * m, k]);
                [0..m, m..2 * m].map(|rows| both.row_range(rows).expect("there are 2m rows"))
            } else {
                [(); 2].map(|()| inputs.weight(inward, [count, m, k]))
            };
            let (x, scores) = (inputs.norm(inputs.row(k)), (inputs.row(count) * 4.0).softmax());
            let chosen = scores.top_k(used);
            let weights = scores.take(chosen);
            let hidden = x.expert_matmul(&gate, chosen).unary(activation) * x.expert_matmul(&up, chosen);
            hidden.expert_matmul(&inputs.weight(down, [count, k, m]), chosen).mix(weights / weights.sum())
        })
    }

    /// Beside a shared expert, whose last GEMV can run together with that of the routed ones.
    fn with_shared(self, [inward, down]: [BlockType; 2], [m, k]: [usize; 2], feed: Feed) -> Case {
        let Self { count, used, .. } = self;
        let params =
            format!("type_a=[{inward},{down}],n_mats={count},n_used={used},m={m},k={k},fused=shared_expert");
        Case::new("MUL_MAT_ID", params, feed, 3 * (used + 1) * m * k, CHAINED_GEMMS, move |inputs| {
            let (x, scores) = (inputs.norm(inputs.row(k)), inputs.row(count));
            let shared = inputs.linear(x, inward, m).silu() * inputs.linear(x, inward, m);
            let chosen = scores.top_k(used);
            let [gate, up] = [(); 2].map(|()| x.expert_matmul(&inputs.weight(inward, [count, m, k]), chosen));
            let routed = (gate.silu() * up).expert_matmul(&inputs.weight(down, [count, k, m]), chosen);
            routed.mix(scores.take(chosen)) + inputs.linear(shared, down, k)
        })
    }
}
