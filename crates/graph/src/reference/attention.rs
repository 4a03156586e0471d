//! Paged keys and values, and attention over them.

use dacapo_gguf::BlockType;

use super::rowwise::{softmax, unary};
use super::value::{Row, Value, add_scaled, dot};
use crate::{KvCache, PAGE_TOKENS, Shape, Span, Step, Unary};

pub struct Cache {
    layout: KvCache,
    /// Each token's keys, then its values. A page is empty until a step uses it.
    pages: Vec<Vec<f32>>,
}

impl Cache {
    pub fn new(layout: KvCache, pages: usize) -> Self {
        Self { layout, pages: vec![Vec::new(); pages] }
    }

    /// The page and the offset in it of a position's entry.
    fn locate(&self, span: &Span, position: usize) -> (usize, usize) {
        let page = span.pages[self.layout.pool][position / PAGE_TOKENS];
        (page as usize, position % PAGE_TOKENS * self.layout.entry_len())
    }

    pub fn append(&mut self, inputs: &[&Value], rows: &[Row], step: Step<'_>) {
        for span in step.spans {
            for position in self.layout.window.first_seen(span.position)..span.end() {
                let (page, _) = self.locate(span, position);
                self.pages[page].resize(PAGE_TOKENS * self.layout.entry_len(), 0.0);
            }
        }
        for row in rows {
            let (page, offset) = self.locate(&step.spans[row.span], row.position);
            let parts = inputs.iter().zip(self.layout.parts());
            let entry = parts.flat_map(|(input, (stored, _))| as_cached(stored, input.row(row.index)));
            self.pages[page][offset..].iter_mut().zip(entry).for_each(|(stored, value)| *stored = value);
        }
    }

    pub fn attend(
        &self,
        queries: &Value,
        scale: f32,
        cap: Option<f32>,
        rows: &[Row],
        step: Step<'_>,
    ) -> Value {
        let KvCache { kv_heads, key_dim, value_dim, latent, window, .. } = self.layout;
        let heads = queries.shape.heads;
        Value::by_rows(Shape { heads, dim: value_dim }, rows.len(), |index, out| {
            let Row { span, position, .. } = rows[index];
            let entries: Vec<_> = (window.first_seen(position)..=position)
                .map(|seen| self.locate(&step.spans[span], seen))
                .map(|(page, offset)| &self.pages[page][offset..])
                .collect();
            for (head, out) in out.chunks_mut(value_dim).enumerate() {
                let kv_head = head / (heads / kv_heads);
                let key = kv_head * key_dim;
                let value = if latent { key } else { kv_heads * key_dim + kv_head * value_dim };
                let mut weights: Vec<_> = (entries.iter())
                    .map(|entry| scale * dot(queries.head(index, head), &entry[key..][..key_dim]))
                    .map(|score| cap.map_or(score, |cap| unary(Unary::Cap(cap), score)))
                    .collect();
                softmax(&mut weights);
                for (entry, weight) in entries.iter().zip(weights) {
                    add_scaled(out, weight, &entry[value..][..value_dim]);
                }
            }
        })
    }
}

/// Quantization is part of the operation, whereas rounding to f16 is a back end's own error.
fn as_cached(stored: BlockType, values: &[f32]) -> Vec<f32> {
    let mut values = values.to_vec();
    if stored != BlockType::F16 {
        let mut blocks = vec![0; stored.bytes_for(values.len())];
        stored.encode(&values, &mut blocks);
        stored.decode(&blocks, &mut values);
    }
    values
}
