//! The launch of a fused GEMM, as a GEMV, a tiled GEMM or a grouped GEMM.

use super::context::{Lowering, Routing};
use crate::plan::argument::{Element, Operand, Output, SegmentData};
use crate::plan::fusion::{FusedGemm, Segment};
use crate::plan::launch::Launch;
use crate::plan::region::Region;
use crate::select::config::Epilogue;
use crate::select::gemm::tiled::{self, InputLayout, Tiling};
use crate::select::gemm::{self, GemmDesc, GemmKind};
use crate::select::tiles::ROW_TILE;

impl Lowering<'_> {
    pub fn gemm(&mut self, gemm: &FusedGemm) -> Launch {
        let desc = self.gemm_desc(gemm);
        match gemm::kind(&desc, self.target) {
            GemmKind::Gemv { tokens } => self.gemv(gemm, desc, tokens),
            GemmKind::Gemm(tiling) => {
                let input = self.gemm_input(gemm, tiling.tokens);
                let loras = self.loras(gemm, input);
                let launch = self.tiled_gemm(gemm, &desc, tiling, input, None);
                if loras.iter().any(Option::is_some) { launch.array("loras", loras) } else { launch }
            }
            GemmKind::GroupedGemm(tiling) => {
                let (input, routing) = self.sorted_input(gemm, &desc, tiling.tokens);
                self.tiled_gemm(gemm, &desc, tiling, input, Some(routing))
            }
        }
    }

    pub fn tiled_gemm(
        &mut self,
        gemm: &FusedGemm,
        desc: &GemmDesc,
        tiling: Tiling,
        input: Operand,
        routing: Option<Routing>,
    ) -> Launch {
        let (rows, live_rows) = match routing {
            Some(routing) => (routing.slots, routing.live_slots),
            None => (desc.tokens, self.step.live_rows(gemm.rows)),
        };
        let layout = InputLayout { rows, tile: input.tile, scaled: input.scales.is_some() };
        let selected = tiled::select(desc, tiling, layout, self.target);
        let partials = self.workspace(&selected);
        let launch = Launch::new(selected)
            .argument("input", Some(input))
            .argument("max_splits", tiling.max_splits)
            .writes("partials", Element::F32x4, partials)
            .writes("flags", Element::U32, Region::Flags.at(0))
            .reads("live_rows", Element::I32, live_rows)
            .reads("tile_experts", Element::I32, routing.map(|routing| routing.tile_experts))
            .reads("scatter", Element::I32, routing.map(|routing| routing.slot_pairs));
        self.with_segments(launch, gemm, desc)
    }

    /// Adds each segment's weights and output.
    pub fn with_segments(&mut self, launch: Launch, gemm: &FusedGemm, desc: &GemmDesc) -> Launch {
        let segments = gemm.segments.iter().map(|segment| self.segment_data(segment, desc.heads)).collect();
        let matrices: Vec<_> =
            desc.matrices().map(|shape| format!("{} {}", shape.block_type, shape.rows)).collect();
        let groups = if desc.groups() > 1 { format!("{} x ", desc.groups()) } else { String::new() };
        launch
            .array("segments", segments)
            .sizes(format!("{groups}[{}] x {}", matrices.join(" + "), self.graph[gemm.input].shape.dim))
            .moves(desc.weight_bytes())
    }

    pub fn segment_data(&mut self, segment: &Segment, heads: usize) -> SegmentData {
        let weights = &self.fused.weights;
        let matrix = &weights[segment.matrix];
        let [tiles, inverse_scales] = self.matrix_pointers(matrix);
        let output = self.segment_output(segment, heads * matrix.shape.rows);
        let biases = segment.clamp.biases.map(|bias| bias.map(|weight| weights.floats[&weight]));
        SegmentData { tiles, inverse_scales, output, cap: segment.cap, biases, clamp: segment.clamp.numbers }
    }

    fn segment_output(&mut self, segment: &Segment, width: usize) -> Output {
        match segment.epilogue {
            Epilogue::SiluGated
            | Epilogue::GeluGated
            | Epilogue::ClampedGated
            | Epilogue::CappedGated
            | Epilogue::SquaredRelu
            | Epilogue::Gelu
            | Epilogue::GeluErf => {
                let reader = self
                    .fused
                    .sole_padded_reader(segment.results[0])
                    .expect("fusion gates only what one GEMM reads");
                Output::Operand(self.operand_for(reader, false))
            }
            Epilogue::Plain | Epilogue::Capped => {
                let (all, mut start) = (self.room_for(segment.results[0], width), 0);
                for &result in &segment.results {
                    self.stored.insert(result, all.skip(start));
                    start += self.graph[result].shape.dim.next_multiple_of(ROW_TILE);
                }
                Output::F32(all.first)
            }
        }
    }
}
