//! A model as the device runs it: one fused graph, or two that share weights and caches if it streams.

use std::sync::Arc;

use dacapo_graph::{Graph, Limits, Split};

use super::fusion::Fused;

pub struct Program {
    /// Multiplies only by resident weights, and offloads the rest to the host.
    pub plain: Fused,
    /// For long steps, in which the host's weights are streamed to the device instead.
    streaming: Option<(Split, Fused)>,
}

impl Program {
    pub fn whole(graph: Arc<Graph>) -> Self {
        Self { plain: Fused::new(graph), streaming: None }
    }

    pub fn split(split: Split) -> Self {
        let plain = Fused::new(split.graph.clone());
        let fused = split.streaming.as_ref().map(|streaming| {
            Fused::with_weights(streaming.graph.clone(), plain.weights.streaming(split.matrices.clone()))
        });
        Self { plain, streaming: fused.map(|fused| (split, fused)) }
    }

    /// The graph whose layout has every weight.
    pub fn fullest(&self) -> &Fused {
        self.streaming.as_ref().map_or(&self.plain, |(_, fused)| fused)
    }

    /// The graph that streams, if a plan for this many tokens uses it.
    pub fn streaming(&self, tokens: usize, limits: &Limits) -> Option<&Fused> {
        self.streaming.as_ref().filter(|(split, _)| split.streams(tokens, limits)).map(|(_, fused)| fused)
    }

    pub fn fused(&self, tokens: usize, limits: &Limits) -> &Fused {
        self.streaming(tokens, limits).unwrap_or(&self.plain)
    }
}
