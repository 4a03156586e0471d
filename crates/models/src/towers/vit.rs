//! The parts of a vision transformer (ViT), and the inputs that tell it where each patch lies.

use std::sync::Arc;

use dacapo_graph::{Graph, InputRows, Tensor};

use super::layout::Size;
use super::sizes::Sizes;
use crate::Result;
use crate::layers::images;
use crate::scope::Scope;

const PIXELS: &str = "pixels";
const CELLS: &str = "cells";
const SHARES: &str = "shares";
const TURNS: &str = "turns";

/// Where each patch lies, in those ways that the family reads.
#[derive(Default)]
pub struct Inputs {
    /// Rows of the table of positions, and the weight of each in the patch's position embedding.
    cells: Vec<f32>,
    shares: Vec<f32>,
    turns: Vec<f32>,
    /// Of each axis, coordinate and pair. A whole row or column of patches shares them.
    sin_cos: [Vec<Vec<(f64, f64)>>; 2],
}

impl Inputs {
    pub fn add_cell(&mut self, row: usize, share: f32) {
        self.cells.push(row as f32);
        self.shares.push(share);
    }

    /// A RoPE in two dimensions: half of a head's pairs turn with the first coordinate, and half with the second.
    /// `frequency` gets the coordinate's index and the pair's among its own. `run` is that of [`images::turn`].
    pub fn add_turns(
        &mut self,
        sizes: &Sizes,
        at: Size,
        run: usize,
        frequency: impl Fn(usize, usize) -> f64,
    ) {
        for (axis, known) in self.sin_cos.iter_mut().enumerate() {
            for coordinate in known.len()..=at[axis] {
                let angles = (0..sizes.head_dim / 4).map(|pair| coordinate as f64 * frequency(axis, pair));
                known.push(angles.map(f64::sin_cos).collect());
            }
        }
        let pairs = [0, 1].map(|axis| &self.sin_cos[axis][at[axis]][..]).concat();
        images::add_turns(&mut self.turns, &pairs, run);
    }

    pub fn into_rows(self, encoder: &Graph, pixels: Arc<[f32]>, patches: usize) -> Vec<InputRows> {
        let all = [pixels, self.cells.into(), self.shares.into(), self.turns.into()];
        let rows =
            |(name, values)| Some(InputRows { input: encoder.input(name)?, positions: 0..patches, values });
        [PIXELS, CELLS, SHARES, TURNS].into_iter().zip(all).filter_map(rows).collect()
    }
}

/// A patch's normalised colours, one colour after the other.
pub fn pixels<'g>(tower: Scope<'g>, sizes: &Sizes) -> Tensor<'g> {
    tower.builder().input(PIXELS, 3 * sizes.patch * sizes.patch)
}

/// The weighted sum of so many of the table's rows.
pub fn position<'g>(tower: Scope<'g>, rows: usize, cells: usize) -> Result<Tensor<'g>> {
    let (table, builder) = (tower.weight("position_embd.weight", &[rows, tower.width()])?, tower.builder());
    Ok(builder.input(CELLS, cells).rows_of(&table).mix(builder.input(SHARES, cells)))
}

/// Applies what [`Inputs::add_turns`] gave with the same `run`.
pub fn rope<'g>(block: Scope<'g>, x: Tensor<'g>, run: usize) -> Tensor<'g> {
    images::turn(x, block.builder().input(TURNS, 2 * x.shape().dim), run)
}

/// [`Scope::linear`] with as many outputs as the file has, and between the bounds that it has for either side.
pub fn linear<'g>(scope: Scope<'g>, layer: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let clamped = |side: &str, x: Tensor<'g>| -> Result<Tensor<'g>> {
        let [min, max] = ["min", "max"].map(|end| format!("{layer}.{side}_{end}"));
        let bound = |name: &str| Ok::<_, crate::Error>(scope.weight(name, &[1])?.to_f32()[0]);
        Ok(if scope.has(&min) { x.at_least(bound(&min)?).at_most(bound(&max)?) } else { x })
    };
    clamped("output", scope.linear(layer, clamped("input", x)?, scope.rows(&format!("{layer}.weight"))?)?)
}

/// Queries, keys and values, each as `[heads, dim]`.
pub fn project<'g>(block: Scope<'g>, sizes: &Sizes, x: Tensor<'g>) -> Result<[Tensor<'g>; 3]> {
    let width = block.width();
    let parts = if block.has("attn_qkv.weight") {
        let all = block.linear("attn_qkv", x, 3 * width)?;
        [0, 1, 2].map(|part| all.slice(part * width..(part + 1) * width))
    } else {
        [linear(block, "attn_q", x)?, linear(block, "attn_k", x)?, linear(block, "attn_v", x)?]
    };
    Ok(parts.map(|part| part.split_heads(sizes.heads)))
}

/// Every patch sees every other. Without a `scale`, it is the usual one.
pub fn attend<'g>(block: Scope<'g>, [q, k, v]: [Tensor<'g>; 3], scale: Option<f32>) -> Result<Tensor<'g>> {
    let scale = scale.unwrap_or((q.shape().dim as f32).sqrt().recip());
    linear(block, "attn_out", k.bidirectional_with(v, None).attend(q, scale, None).merge_heads())
}

/// The MLP, which is gated if the file has a gate.
pub fn mlp<'g>(
    block: Scope<'g>,
    x: Tensor<'g>,
    activation: fn(Tensor<'g>) -> Tensor<'g>,
) -> Result<Tensor<'g>> {
    let hidden = match block.has("ffn_gate.weight") {
        true => activation(linear(block, "ffn_gate", x)?) * linear(block, "ffn_up", x)?,
        false => activation(linear(block, "ffn_up", x)?),
    };
    linear(block, "ffn_down", hidden)
}

/// A block with LayerNorms. `rotate` is applied to its queries and keys.
pub fn block<'g>(
    block: Scope<'g>,
    sizes: &Sizes,
    x: Tensor<'g>,
    rotate: impl Fn(Tensor<'g>) -> Tensor<'g>,
) -> Result<Tensor<'g>> {
    let [q, k, v] = project(block, sizes, block.layer_norm("ln1", x)?)?;
    let x = x + attend(block, [rotate(q), rotate(k), v], None)?;
    Ok(x + mlp(block, block.layer_norm("ln2", x)?, Tensor::gelu)?)
}

/// The mean of a token's patches.
pub fn mean<'g>(tower: Scope<'g>, patches: Tensor<'g>) -> Tensor<'g> {
    let count = patches.shape().heads;
    patches.mix(tower.numbers(&vec![(count as f32).recip(); count]))
}
