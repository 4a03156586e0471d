//! Vision towers, from llama.cpp's mmproj files: one file for each family, and the parts that they share.
//!
//! A tower is two graphs. The *encoder* has a row for each patch of a [`View`]. The *projector* has a row for each
//! square of patches that merge into one token, and gives that token's embedding. Patches are fed square by square, so
//! the encoder's rows are the projector's without being moved.

mod family;
mod file;
mod gemma3;
mod gemma4;
mod idefics3;
mod layout;
mod pixtral;
mod qwen3vl;
mod sizes;
mod vit;

use std::sync::Arc;

use dacapo_gguf::Gguf;
use dacapo_graph::{Builder, Executor, Graph, InputRows, Limits, PAGE_TOKENS, Span, StateSlots, Step};

use self::family::Family;
pub use self::family::Filter;
pub use self::layout::{Layout, Piece, Size, View};
use self::sizes::Sizes;
pub use self::sizes::TokenLimits;
use crate::keys::Table;
use crate::layers::images;
use crate::scope::Source;
use crate::{Error, Result};

const FAMILIES: [&Family; 5] =
    [&gemma3::FAMILY, &gemma4::FAMILY, &idefics3::FAMILY, &pixtral::FAMILY, &qwen3vl::FAMILY];

/// The projector's input.
const MERGED: &str = "merged patches";

pub struct Tower {
    encoder: Arc<Graph>,
    projector: Arc<Graph>,
    family: &'static Family,
    sizes: Sizes,
    /// The mean and the deviation of each colour.
    colours: [Vec<f32>; 2],
}

impl Tower {
    pub fn new(file: &Gguf, limits: TokenLimits) -> Result<Self> {
        let name = file::projector_type(file)?;
        let family = *FAMILIES.iter().find(|family| family.name == name).ok_or_else(|| Error::Tower {
            name: name.chars().take(80).collect(),
            known: FAMILIES.map(|family| family.name).join(", "),
        })?;
        let file = file::normalise(file);
        let (table, builder) = (Table::new(file.metadata(), file::KEYS), Builder::default());
        let (keys, source) = (table.keys(), Source::new(&file, table.keys(), &builder)?);
        let sizes = (family.sizes)(source.model(), limits)?.within(limits)?;

        let encoder = builder.finish((family.encoder)(source.model(), &sizes)?)?;
        let patches = sizes.merge * sizes.merge;
        let merged = builder.input(MERGED, patches * encoder.output_width()).split_heads(patches);
        let projector = builder.finish((family.projector)(source.model(), merged)?)?;
        source.check_all_used()?;
        let colours = [keys.list("image_mean", 3)?, keys.list("image_std", 3)?];
        if !colours[1].iter().all(|&deviation: &f32| deviation > 0.0) {
            return Err(keys.wrong("image_std", "three numbers above zero"));
        }
        Ok(Self { encoder: encoder.into(), projector: projector.into(), family, sizes, colours })
    }

    /// The model's file with a key that gives its graph the inputs for this tower's embeddings.
    pub fn attach(&self, model: &Gguf) -> Result<Gguf> {
        let architecture: &str = model.metadata().require("general.architecture")?;
        if !self.family.models.contains(&architecture) {
            let models = self.family.models.join(" or ");
            let cause = format!("a {} tower goes with {models}, not {architecture:.80}", self.family.name);
            return Err(Error::ForeignTower(cause));
        }
        let table = Table::new(model.metadata(), architecture);
        let (width, given) = (table.keys().size("embedding_length")?, self.projector.output_width());
        let needed = width * (1 + table.keys().count_or(images::DEEPSTACK, 0)?);
        if given != needed {
            return Err(Error::ForeignTower(format!(
                "it gives a token {given} values, and the model takes {needed}"
            )));
        }
        let mut metadata = model.metadata().clone();
        metadata.insert(table.full(images::SEES), true);
        Ok(Gguf::new(metadata, model.tensors().to_vec()))
    }

    /// The token that stands for an image in a template's text, and the whole of what a template writes for one.
    pub fn mark(&self) -> [&'static str; 2] {
        self.family.mark
    }

    /// The token whose place each embedding takes.
    pub fn placeholder(&self) -> &'static str {
        self.family.placeholder
    }

    pub fn filter(&self) -> Filter {
        self.family.filter
    }

    /// The views of an image of this size, and what replaces its mark.
    pub fn layout(&self, size: Size) -> Layout {
        (self.family.layout)(&self.sizes, size)
    }

    /// The columns and rows of a view's tokens.
    pub fn grid(&self, view: &View) -> Size {
        view.size.map(|pixels| pixels / self.sizes.token_pixels())
    }

    /// The encoder and the projector, each with the limits of the largest view.
    pub fn graphs(&self, deterministic: bool) -> [(&Arc<Graph>, Limits); 2] {
        [(&self.encoder, self.patches_per_token()), (&self.projector, 1)].map(|(graph, rows_per_token)| {
            let tokens = self.sizes.max_tokens * rows_per_token;
            let limits = Limits {
                tokens,
                sequences: 1,
                outputs: tokens,
                context: tokens,
                pages: vec![tokens.div_ceil(PAGE_TOKENS); graph.pools.len()],
                state_slots: 0,
                rewind_tokens: 0,
                deterministic,
            };
            (graph, limits)
        })
    }

    /// The fewest rows that each of [those](Self::graphs) usually has.
    pub fn min_rows(&self) -> [usize; 2] {
        [self.patches_per_token(), 1].map(|rows| rows * self.sizes.min_tokens.min(self.sizes.max_tokens))
    }

    pub fn patches_per_token(&self) -> usize {
        self.sizes.merge * self.sizes.merge
    }

    /// The encoder's inputs. `image` has the rows of all that the view is cut out of, each of `width` pixels.
    pub fn encoder_inputs(&self, view: &View, image: &[[u8; 3]], width: usize) -> Vec<InputRows> {
        let (Sizes { patch, merge, .. }, [mean, deviation]) = (self.sizes, &self.colours);
        let grid = view.size.map(|pixels| pixels / patch);
        let normalised = [0, 1, 2].map(|colour| -> [f32; 256] {
            std::array::from_fn(|value| (value as f32 / 255.0 - mean[colour]) / deviation[colour])
        });
        let mut pixels = Arc::from_iter(std::iter::repeat_n(0.0, 3 * view.size[0] * view.size[1]));
        let mut lines = Arc::get_mut(&mut pixels).expect("they are new").chunks_exact_mut(patch);
        let mut inputs = vit::Inputs::default();
        for square in layout::cells(self.grid(view)) {
            for within in layout::cells([merge; 2]) {
                let at = [0, 1].map(|axis| square[axis] * merge + within[axis]);
                let [left, top] = [0, 1].map(|axis| view.corner[axis] + at[axis] * patch);
                for (colour, normalised) in normalised.iter().enumerate() {
                    for (y, line) in (top..top + patch).zip(&mut lines) {
                        for (value, pixel) in line.iter_mut().zip(&image[y * width + left..]) {
                            *value = normalised[usize::from(pixel[colour])];
                        }
                    }
                }
                (self.family.place)(&self.sizes, at, grid, &mut inputs);
            }
        }
        inputs.into_rows(&self.encoder, pixels, grid[0] * grid[1])
    }

    /// Runs both [graphs](Self::graphs) on a view's [inputs](Self::encoder_inputs), and returns its tokens' embeddings.
    pub fn run<'e>(
        &self,
        [encoder, projector]: &'e mut [Box<dyn Executor>; 2],
        view: &View,
        inputs: &[InputRows],
    ) -> dacapo_graph::Result<&'e [f32]> {
        let rows: usize = self.grid(view).iter().product();
        let tokens = vec![0; rows * self.patches_per_token()];
        let [pages, projector_pages] = self.graphs(false).map(|(_, limits)| {
            Vec::from_iter(limits.pages.iter().map(|&count| Vec::from_iter(0..count as u32)))
        });
        let (state, outputs) = (StateSlots::default(), tokens.len());
        let patches = Span {
            tokens: &tokens,
            position: 0,
            outputs,
            pages: &pages,
            state,
            inputs,
            bidirectional: false,
        };
        let merged =
            Span { tokens: &tokens[..rows], outputs: rows, pages: &projector_pages, inputs: &[], ..patches };
        let input = self.projector.input(MERGED).expect("it was declared");
        if let Some(encoded) = encoder.run_on_device(Step { spans: &[patches] })? {
            return projector.run_with_input(Step { spans: &[merged] }, input, encoded);
        }
        let values = encoder.run(Step { spans: &[patches] })?.into();
        let inputs = &[InputRows { input, positions: 0..rows, values }];
        projector.run(Step { spans: &[Span { inputs, ..merged }] })
    }
}
