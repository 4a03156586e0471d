//! The cases of OUT_PROD, with test-backend-ops' parameters.

use std::time::Duration;

use dacapo_gguf::BlockType::{self, F16, F32, Q4K, Q6K, Q8_0};
use dacapo_gguf::Tensor;

use super::case::SMALL_WORK;
use super::inputs::Inputs;
use super::{Check, Timing, Verdict, limit};
use crate::nmse::nmse;
use dacapo_graph::{OutProd, OutProdBackend, Reference, Result, Strided};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Order {
    Plain,
    /// `k` is the fastest axis.
    Transposed,
    /// With gaps along every axis, and the batch's axes swapped.
    Scattered,
}

#[derive(Clone, Copy)]
pub struct Product {
    types: [BlockType; 2],
    sizes: [usize; 3],
    batch: [usize; 2],
    repeats: [usize; 2],
    order: Order,
}

const USUAL: Product =
    Product { types: [F32; 2], sizes: [256, 16, 16], batch: [1; 2], repeats: [1; 2], order: Order::Plain };

fn pairs(values: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
    values.into_iter().flat_map(move |first| values.map(|second| [first, second]))
}

pub fn tests() -> Vec<Product> {
    let mut cases = Vec::new();
    for types in BlockType::ALL.into_iter().flat_map(|a| [[a, F32], [a, F16]]) {
        for ([n, k], batch) in pairs([1, 16]).flat_map(|sizes| pairs([1, 3]).map(move |batch| (sizes, batch)))
        {
            cases.extend(pairs([1, 2]).map(|repeats| Product {
                types,
                sizes: [256, n, k],
                batch,
                repeats,
                ..USUAL
            }));
        }
    }
    for count in [8, 16, 32] {
        cases.extend([Product { batch: [count, 1], ..USUAL }, Product { repeats: [count, 1], ..USUAL }]);
    }
    let ragged = [
        ([F32, F32], [37, 5, 19]),
        ([F32, F16], [132, 20, 70]),
        ([F32, F32], [100, 12, 1100]),
        ([F32, F32], [200, 140, 75]),
        ([F16, F16], [70, 133, 9]),
        ([Q8_0, F32], [96, 7, 300]),
        ([Q4K, F32], [768, 130, 37]),
        ([Q6K, F16], [512, 3, 17]),
    ];
    for (types, sizes) in ragged {
        let orders = [Order::Plain, Order::Transposed, Order::Scattered];
        cases.extend(orders.map(|order| Product { types, sizes, order, batch: [2, 1], repeats: [1, 2] }));
    }
    cases.extend([
        Product { order: Order::Transposed, ..USUAL },
        // More entries than the later axes of a GPU's grid hold.
        Product { sizes: [4, 2, 3], batch: [300, 2], repeats: [1, 117], ..USUAL },
        Product { sizes: [128, 512, 512], batch: [8, 1], repeats: [4, 1], ..USUAL },
        Product { sizes: [4096, 16, 2048], ..USUAL },
        Product { sizes: [4096, 2048, 260], ..USUAL },
        Product { sizes: [1024, 2052, 256], batch: [2, 2], order: Order::Transposed, ..USUAL },
    ]);
    cases
}

pub fn benchmarks() -> Vec<Product> {
    let mut cases = [1, 8, 16, 32].map(|count| Product { batch: [count, 1], ..USUAL }).to_vec();
    cases.extend([8, 16, 32].map(|count| Product { repeats: [count, 1], ..USUAL }));
    cases.extend([
        Product { batch: [32, 8], ..USUAL },
        Product { sizes: [128, 512, 512], batch: [8, 1], repeats: [4, 1], ..USUAL },
        Product { sizes: [4096, 16, 2048], ..USUAL },
        Product { sizes: [4096, 4096, 512], ..USUAL },
    ]);
    cases
}

impl Product {
    fn make(&self) -> OutProd {
        let (Self { types, sizes: [m, n, k], batch, repeats, order }, inputs) = (*self, Inputs::new(0));
        let entries = [batch[0] * repeats[0], batch[1] * repeats[1]];
        let (gapped, plain) = (k * (2 * n + 1) + 3, [n * k, n * k * entries[0]]);
        let strides = match order {
            Order::Plain => [1, n, plain[0], plain[1]],
            Order::Transposed => [k, 1, plain[0], plain[1]],
            Order::Scattered => [2, 2 * n + 1, gapped * entries[1], gapped],
        };
        let last: usize =
            [n, k, entries[0], entries[1]].iter().zip(strides).map(|(len, stride)| (len - 1) * stride).sum();
        let data = Tensor::from_f32("b", [last + 1], types[1], &inputs.uniform(last + 1)).data;
        let a = inputs.weight(types[0], [batch[0] * batch[1], k, m]);
        OutProd { a, b: Strided { block_type: types[1], data, strides }, n, batch, repeats }
    }

    fn multiply_adds(&self) -> usize {
        self.sizes.iter().chain(&self.batch).chain(&self.repeats).product()
    }
}

impl Check for Product {
    fn is_training(&self) -> bool {
        true
    }

    fn op(&self) -> &'static str {
        OutProd::NAME
    }

    fn params(&self) -> String {
        let Self { types: [a, b], sizes: [m, n, k], batch, repeats, order } = self;
        let order = match order {
            Order::Plain => "trans_b=0",
            Order::Transposed => "trans_b=1",
            Order::Scattered => "trans_b=0,gaps=1",
        };
        format!("type_a={a},type_b={b},m={m},n={n},k={k},bs={batch:?},nr={repeats:?},{order}")
            .replace(' ', "")
    }

    fn is_small(&self) -> bool {
        self.multiply_adds() <= SMALL_WORK && self.batch[0] * self.batch[1] < 100
    }

    fn test(&self, backend: &dyn OutProdBackend) -> Result<Verdict> {
        let product = self.make();
        let nmse = nmse(&backend.out_prod(&product)?, &Reference.out_prod(&product)?);
        Ok(Verdict { nmse, limit: limit::CHAINED_GEMMS, tokens: None })
    }

    fn time(&self, backend: &dyn OutProdBackend, duration: Duration) -> Result<Timing> {
        let product = self.make();
        let mut beside = backend.time_out_prod(&product, duration)?;
        let (own, bytes) = (beside.remove(0), product.a.bytes() + product.b.data.len() + 4 * product.len());
        Ok(Timing {
            runs: own.runs,
            time: own.time,
            bytes: bytes as u64,
            flops: 2 * self.multiply_adds() as u64,
            beside,
        })
    }
}
