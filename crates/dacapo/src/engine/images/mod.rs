//! The images of a session's requests. A view is encoded only when a step reaches it, so one in the prefix cache never is.

mod encoder;

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use self::encoder::{Encoder, Key};
use super::kv::Salt;
use super::scheduler::{Chunk, Scheduler, Sequence};
use crate::api::{PlacedImages, PlacedView, RequestId};
use crate::error::{Error, Result};
use crate::memory::Layout;
use crate::model::{Model, Vision};

pub struct Images {
    model: Model,
    encoder: Encoder,
    requests: HashMap<RequestId, Views>,
    /// The time that encoding has taken since this was last reset.
    pub time: Duration,
}

struct Views {
    all: Vec<(Key, PlacedView)>,
    /// The one whose embeddings its sequence has now.
    attached: Option<usize>,
}

fn vision(model: &Model) -> &Vision {
    model.vision().expect("only a model with a tower has images")
}

fn key(PlacedView { image, view, .. }: &PlacedView) -> Key {
    let numbers = view.resizes.iter().chain([&view.corner, &view.size]).flatten();
    numbers
        .fold(Sha256::new_with_prefix(image.digest), |hash, number| hash.chain_update(number.to_le_bytes()))
        .finalize()
        .into()
}

impl Images {
    /// Loads the model's tower, if it has one.
    pub fn new(model: &Model, layout: &Layout) -> Result<Option<Self>> {
        let Some(vision) = model.vision() else { return Ok(None) };
        let encoder = Encoder::new(model, vision, layout.limits.deterministic)?;
        Ok(Some(Self { model: model.clone(), encoder, requests: HashMap::new(), time: Duration::ZERO }))
    }

    pub fn encoded_views(&self) -> u64 {
        self.encoder.encoded
    }

    pub fn tower_time(&self) -> Duration {
        self.encoder.time
    }

    /// Gives a new sequence its images.
    pub fn add(&mut self, sequence: &mut Sequence, images: &PlacedImages, layout: &Layout) -> Result<()> {
        let Vision { tower, bidirectional, .. } = vision(&self.model);
        for placed in images.0.iter() {
            let (extent, tokens) = (placed.extent(), placed.runs.iter().map(Range::len).sum::<usize>());
            if extent.end > sequence.tokens.len()
                || tokens != tower.grid(&placed.view).iter().product::<usize>()
            {
                return Err(Error::Invalid(
                    "the images are of another prompt or model; encode both together".into(),
                ));
            }
            let outputs = extent.end.saturating_sub(sequence.logits_from.max(extent.start));
            if *bidirectional && (tokens > layout.limits.tokens || outputs > layout.limits.outputs) {
                return Err(Error::Invalid(format!(
                    "this model reads the {tokens} tokens of an image in one step; use -ub {tokens} or more, and ask \
                     for no logits within an image"
                )));
            }
        }
        let all = images.0.iter().map(|placed| (key(placed), placed.clone())).collect();
        self.place(sequence, all);
        Ok(())
    }

    /// Follows a context shift, which has dropped these positions and no part of a view.
    pub fn shift(&mut self, sequence: &mut Sequence, dropped: Range<usize>) {
        let Some(Views { mut all, .. }) = self.requests.remove(&sequence.id) else { return };
        sequence.salts.retain(|salt| !all.iter().any(|(key, _)| *key == salt.digest));
        all.retain(|(_, placed)| !dropped.contains(&placed.extent().start));
        for run in
            all.iter_mut().flat_map(|(_, placed)| &mut placed.runs).filter(|run| run.start >= dropped.end)
        {
            *run = run.start - dropped.len()..run.end - dropped.len();
        }
        self.place(sequence, all);
    }

    fn place(&mut self, sequence: &mut Sequence, all: Vec<(Key, PlacedView)>) {
        let Vision { tower, inputs, .. } = vision(&self.model);
        sequence.views = all.iter().map(|(_, placed)| placed.extent()).collect();
        sequence
            .salts
            .extend(all.iter().map(|(key, placed)| Salt { position: placed.extent().start, digest: *key }));
        sequence.inputs.retain(|rows| !inputs.is_of_tokens(rows));
        let grids = all.iter().map(|(_, placed)| (placed.extent().start, tower.grid(&placed.view)));
        inputs.set_turns(&Vec::from_iter(grids), &mut sequence.inputs);
        self.requests.insert(sequence.id, Views { all, attached: None });
    }

    pub fn forget(&mut self, request: RequestId) {
        self.requests.remove(&request);
    }

    /// Leaves each chunk's sequence with the embeddings of the view that the chunk has a part of, and no others.
    pub fn attach(&mut self, scheduler: &mut Scheduler, chunks: &[Chunk]) -> Result<()> {
        let (Vision { tower, inputs, .. }, started) = (vision(&self.model), Instant::now());
        for chunk in chunks {
            let Some(Views { all, attached }) = self.requests.get_mut(&chunk.id) else { continue };
            let sequence = scheduler.sequence(chunk.id).expect("it is scheduled");
            let wanted = sequence.view_within(chunk.start..chunk.end);
            if wanted == *attached {
                continue;
            }
            sequence.inputs.retain(|rows| !inputs.is_of_tokens(rows));
            if let Some((key, placed)) = wanted.map(|index| &all[index]) {
                let (embeddings, mut first) = (self.encoder.embeddings(tower, *key, placed)?, 0);
                for run in &placed.runs {
                    sequence.inputs.extend(inputs.of_tokens(run.clone(), &embeddings, first));
                    first += run.len();
                }
            }
            *attached = wanted;
        }
        self.time += started.elapsed();
        Ok(())
    }
}
