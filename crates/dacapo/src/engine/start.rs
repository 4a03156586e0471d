//! Starts a session: loads the weights, reserves its memory and prepares its source of drafts.

use super::draft_model::DraftModel;
use super::session::Session;
use super::speculation::{Drafter, Ngrams, Proposer};
use crate::api::{SessionOptions, Speculation};
use crate::error::{Error, Result};
use crate::memory::Layout;
use crate::model::Model;

/// The models of a family may name a few control tokens differently: up to one in this many.
const TOLERANCE: usize = 100;

impl Model {
    /// Reserves all the memory that a session will need, or refuses with the numbers.
    pub fn session(&self, options: &SessionOptions) -> Result<Session> {
        // A draft model takes its memory first, so that automatic sizes fit into what it leaves.
        let start = |speculation| drafter(speculation, self, &self.layout(options)?);
        let drafter = options.speculation.as_ref().map(start).transpose()?;
        let mut resident = self.resident();
        let layout = self.plan(resident.as_ref(), options)?;
        resident.take_if(|loaded| loaded.offload != layout.offload);
        let loaded = match &*resident {
            Some(loaded) => loaded,
            None => resident.insert(self.load(layout.offload, layout.weight_bytes)?),
        };
        let executor = loaded.weights.clone().executor(layout.limits.clone()).map_err(Error::backend)?;
        Session::new(self.clone(), layout, executor, drafter)
    }
}

/// `layout` is about what the session of `target` will have.
fn drafter(speculation: &Speculation, target: &Model, layout: &Layout) -> Result<Drafter> {
    let proposer: Box<dyn Proposer> = match &speculation.model {
        Some(model) => Box::new(draft_model(model, target, layout)?),
        None => Box::new(Ngrams),
    };
    Ok(Drafter::new(proposer, speculation.max_tokens))
}

fn draft_model(model: &Model, target: &Model, layout: &Layout) -> Result<DraftModel> {
    let (own, wanted) = (model.tokenizer()?, target.tokenizer()?);
    let shared = own.0.len().min(wanted.0.len());
    let differing = (0..shared as u32).filter(|&id| own.piece(id) != wanted.piece(id)).count();
    if differing > shared / TOLERANCE || model.gives_embeddings() {
        return Err(Error::Invalid(format!(
            "the draft model (-md) cannot write this model's tokens: {differing} of {shared} differ; use \
                 a smaller text model of the same family"
        )));
    }
    let start = || {
        let options = SessionOptions::new().sequences(layout.sequences);
        let context = model.layout(&options)?.cache_tokens.min(layout.cache_tokens);
        model.session(&options.context(context))
    };
    let session = start().map_err(|error| match error {
        Error::OutOfMemory(cause) => Error::OutOfMemory(format!("for the draft model (-md), {cause}")),
        error => error,
    })?;
    Ok(DraftModel::new(session, target.info().vocabulary))
}
