//! Where a language model takes in images. Without a [tower](crate::towers), none of this adds to a graph.

use std::ops::Range;
use std::sync::Arc;

use dacapo_gguf::Gguf;
use dacapo_graph::{Cached, Graph, InputId, InputRows, Op, Rope, Tensor};

use crate::Result;
use crate::keys::Table;
use crate::scope::Scope;

/// The key that a tower sets in its model's file.
pub const SEES: &str = "vision.attached";
/// The number of a model's first blocks that each add a further embedding of an image's token.
pub const DEEPSTACK: &str = "n_deepstack_layers";
const SECTIONS: &str = "rope.dimension_sections";

const EMBEDDINGS: &str = "image embeddings";
/// One for an image's token.
const IS_IMAGE: &str = "is image";
const TURNS: &str = "image turns";

pub fn sees(scope: Scope<'_>) -> Result<bool> {
    Ok(scope.keys.get(SEES)? == Some(true))
}

/// A token's own embedding, or else the image's in its place.
pub fn or_image<'g>(model: Scope<'g>, embedded: Tensor<'g>) -> Result<Tensor<'g>> {
    if !sees(model)? {
        return Ok(embedded);
    }
    Ok(embedded * (model.builder().input(IS_IMAGE, 1) * -1.0 + 1.0) + embedding(model, 0)?)
}

/// DeepStack: a block's result, plus the further embedding that an image's token has for that block.
pub fn with_deepstack<'g>(block: Scope<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let adds = sees(block)? && block.index() < block.keys.count_or(DEEPSTACK, 0)?;
    Ok(if adds { x + embedding(block, block.index() + 1)? } else { x })
}

fn embedding(scope: Scope<'_>, index: usize) -> Result<Tensor<'_>> {
    let (width, count) = (scope.width(), 1 + scope.keys.count_or(DEEPSTACK, 0)?);
    Ok(scope.builder().input(EMBEDDINGS, count * width).slice(index * width..(index + 1) * width))
}

/// The cache for attention in which the tokens of an image see each other.
pub fn bidirectional<'g>(block: Scope<'g>, cache: Cached<'g>) -> Result<Cached<'g>> {
    Ok(if sees(block)? { cache.by_span() } else { cache })
}

/// The multimodal RoPE (M-RoPE): the plain one, and then a turn from the token's place in the sequence to its
/// time, row and column.
pub fn multimodal_rope<'g>(block: Scope<'g>, x: Tensor<'g>, rope: &Arc<Rope>) -> Result<Tensor<'g>> {
    let (x, rotated, dim) = (x.rope(rope), 2 * rope.frequencies.len(), x.shape().dim);
    if !sees(block)? {
        return Ok(x);
    }
    let turns = block.builder().input(TURNS, 2 * rotated);
    Ok(match rotated < dim {
        true => turn(x.slice(0..rotated), turns, rotated).concat(x.slice(rotated..dim)),
        false => turn(x, turns, dim),
    })
}

/// Rotates the pairs of each head by what [`turns`] made of their angles. A head consists of runs of `run` values, and
/// each value of a run's first half is paired with one of its second.
pub fn turn<'g>(x: Tensor<'g>, turns: Tensor<'g>, run: usize) -> Tensor<'g> {
    let (runs, dim) = (x.split_heads(x.width() / run), x.shape().dim);
    let partners = runs.slice(run / 2..run).concat(runs.slice(0..run / 2)).split_heads(x.shape().heads);
    x + x * turns.slice(0..dim) + partners * turns.slice(dim..2 * dim)
}

/// Appends, for each value of a head, its cosine less one, and then its partner's factor. So zeros turn nothing.
/// `pairs` has the sine and the cosine of each pair's angle.
pub fn add_turns(turns: &mut Vec<f32>, pairs: &[(f64, f64)], run: usize) {
    let (dim, half, start) = (2 * pairs.len(), run / 2, turns.len());
    turns.resize(start + 2 * dim, 0.0);
    let (own, partners) = turns[start..].split_at_mut(dim);
    for ((own, partners), pairs) in own.chunks_mut(run).zip(partners.chunks_mut(run)).zip(pairs.chunks(half))
    {
        for (first, &(sin, cos)) in pairs.iter().enumerate() {
            (own[first], own[first + half]) = ((cos - 1.0) as f32, (cos - 1.0) as f32);
            (partners[first], partners[first + half]) = (-sin as f32, sin as f32);
        }
    }
}

/// Fills the inputs that a model has for images.
pub struct ImageInputs {
    embeddings: InputId,
    is_image: InputId,
    width: usize,
    /// With M-RoPE, its input, and each pair's frequency and axis: time, row or column.
    rope: Option<(InputId, Vec<(f64, usize)>)>,
}

impl ImageInputs {
    /// Of a file that a tower is attached to, and its graph.
    pub fn new(file: &Gguf, graph: &Graph) -> Result<Self> {
        let [embeddings, is_image] = [EMBEDDINGS, IS_IMAGE].map(|name| graph.input(name).expect("it sees"));
        let plain =
            graph.nodes.iter().find_map(|node| if let Op::Rope(rope) = &node.op { Some(rope) } else { None });
        let rope = graph.input(TURNS).zip(plain).map(|(input, plain)| -> Result<_> {
            let table = Table::new(file.metadata(), file.metadata().require("general.architecture")?);
            let sections: Vec<usize> = table.keys().list(SECTIONS, 4)?;
            // The axes take the pairs by turns, and time takes what is left.
            let axis = |pair: usize| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
            let pairs = plain.frequencies.iter().enumerate();
            Ok((input, pairs.map(|(pair, &frequency)| (frequency.into(), axis(pair))).collect()))
        });
        Ok(Self { embeddings, is_image, width: graph[embeddings].width, rope: rope.transpose()? })
    }

    /// For tokens at these positions, whose embeddings start at row `first` of a view's.
    pub fn of_tokens(&self, positions: Range<usize>, view: &[f32], first: usize) -> [InputRows; 2] {
        let values = view[first * self.width..][..positions.len() * self.width].into();
        [
            InputRows { input: self.embeddings, positions: positions.clone(), values },
            InputRows { input: self.is_image, positions, values: [1.0].into() },
        ]
    }

    /// Whether these rows come from [`of_tokens`](Self::of_tokens).
    pub fn is_of_tokens(&self, rows: &InputRows) -> bool {
        [self.embeddings, self.is_image].contains(&rows.input)
    }

    /// Replaces the turns of M-RoPE among a sequence's inputs. Each view has its first position, and its columns and rows.
    pub fn set_turns(&self, views: &[(usize, [usize; 2])], inputs: &mut Vec<InputRows>) {
        let Some((input, pairs)) = self.rope.as_ref().map(|(input, pairs)| (*input, pairs)) else { return };
        inputs.retain(|rows| rows.input != input);
        let by = |offsets: [usize; 3], behind: usize| {
            let angles =
                pairs.iter().map(|&(frequency, axis)| (offsets[axis] as f64 - behind as f64) * frequency);
            let mut turns = Vec::new();
            add_turns(&mut turns, &Vec::from_iter(angles.map(f64::sin_cos)), 2 * pairs.len());
            turns
        };
        // An image takes only as many positions as its longer side has tokens, so the text after it falls behind.
        let mut behind = 0;
        for (index, &(start, [columns, rows])) in views.iter().enumerate() {
            let end = start + columns * rows;
            let values = (0..columns * rows).flat_map(|at| by([0, at / columns, at % columns], behind + at));
            inputs.push(InputRows { input, positions: start..end, values: values.collect() });
            behind += columns * rows - columns.max(rows);
            let next = views.get(index + 1).map_or(usize::MAX, |view| view.0);
            inputs.push(InputRows { input, positions: end..next, values: by([0; 3], behind).into() });
        }
    }
}
