//! Training a LoRA adapter on a model as it is stored, quantized or not.

mod checkpoint;
mod data;
mod layout;
mod memory;
mod options;
mod parameters;
mod plan;
mod preference;
mod record;
mod sample;
mod schedule;
mod source;

use std::path::Path;
use std::sync::Arc;

use dacapo_graph::{Batch, Example, Graph, Trainer, TrainingState, Update, WeightId};

use self::checkpoint::Identity;
pub use self::options::FinetuneOptions;
pub use self::plan::FinetunePlan;
use self::preference::{LOOKAHEAD, Preference};
use self::schedule::Schedule;
pub use self::source::{TrainingData, TrainingSet};
use crate::api::Task;
use crate::error::{Error, Result};
use crate::model::Model;

/// What one step of a [`Finetune`] saw.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TrainingStep {
    /// The mean over the tokens that were learned, in nats, before the step changed the adapter. For
    /// preference pairs, the mean of DPO's loss over the pairs.
    pub loss: f64,
    /// The rate at which it changed the adapter.
    pub learning_rate: f32,
    /// The tokens that were read.
    pub tokens: usize,
    /// Whether it was the last of an epoch.
    pub ends_epoch: bool,
}

/// A training run. On the same device and with the same memory to spare, the same run always gives the same adapter.
///
/// ```no_run
/// use dacapo::{FinetuneOptions, Model, ModelOptions, TrainingData};
///
/// # fn main() -> dacapo::Result<()> {
/// let model = Model::open("model.gguf", &ModelOptions::new())?;
/// let mut run = model.finetune(TrainingData::Text("A fugue is a ..."), &FinetuneOptions::new())?;
/// while let Some(step) = run.step()? {
///     println!("{:.3}", step.loss);
/// }
/// run.save_adapter("adapter.gguf")?;
/// let adapted = Model::open("model.gguf", &ModelOptions::new().lora("adapter.gguf", 1.0))?;
/// # Ok(())
/// # }
/// ```
pub struct Finetune {
    trainer: Box<dyn Trainer>,
    graph: Arc<Graph>,
    model: Model,
    schedule: Schedule,
    preference: Option<Preference>,
    identity: Identity,
    notes: Vec<String>,
    done: usize,
}

impl Model {
    /// Checks all the data and reserves the device's memory. It keeps as many activations as that has room
    /// for, or as [`gpu_memory`](crate::ModelOptions::gpu_memory) allows, and recomputes the others.
    pub fn finetune<'a>(
        &self,
        data: impl Into<TrainingSet<'a>>,
        options: &FinetuneOptions,
    ) -> Result<Finetune> {
        if let Some(moved) = self.for_training()? {
            let run = moved.finetune(data, options)?;
            return Ok(Finetune { notes: [moved.notes(), &run.notes].concat(), ..run });
        }
        let (data, (adapted, parameters)) = (data.into(), self.adapted_for_training(options)?);
        let data::Samples { groups, held_out, has_pairs, context, notes } =
            data::samples(self, &data, options.context)?;
        let options = &options.for_data(has_pairs)?;
        let graph = memory::fit(self, &adapted, &parameters, context)?.graph;
        Ok(Finetune {
            trainer: self.internal_backend().trainer(graph.clone(), context).map_err(Error::backend)?,
            model: self.clone(),
            schedule: Schedule::new(groups, held_out, context, options),
            preference: options.beta.map(Preference::new),
            identity: Identity::new(self.file(), &data, options, context, &graph),
            graph,
            notes,
            done: 0,
        })
    }

    /// A dry run of [`finetune`](Self::finetune), which checks the same and reserves nothing.
    pub fn plan_finetune<'a>(
        &self,
        data: impl Into<TrainingSet<'a>>,
        options: &FinetuneOptions,
    ) -> Result<FinetunePlan> {
        if let Some(moved) = self.for_training()? {
            let plan = moved.plan_finetune(data, options)?;
            return Ok(FinetunePlan { notes: [moved.notes(), &plan.notes].concat(), ..plan });
        }
        let (adapted, parameters) = self.adapted_for_training(options)?;
        let samples = data::samples(self, &data.into(), options.context)?;
        let options = &options.for_data(samples.has_pairs)?;
        let step = memory::fit(self, &adapted, &parameters, samples.context)?;
        Ok(FinetunePlan::new(samples, self.tokenizer()?, options, &step))
    }

    fn adapted_for_training(&self, options: &FinetuneOptions) -> Result<(Graph, Vec<WeightId>)> {
        options.validate()?;
        if self.is_held_back() {
            let cause = "fine-tuning needs the whole model on one device; drop -ngl and -ncmoe";
            return Err(Error::Invalid(format!("{cause}, or use --device cpu")));
        }
        if self.gives_embeddings() {
            return Err(Error::Invalid("a model that is opened for embeddings cannot be fine-tuned".into()));
        }
        if self.adapters().input.is_some() {
            return Err(Error::Invalid(
                "a model that is opened with lora_per_request cannot be fine-tuned".into(),
            ));
        }
        parameters::adapted(self, options)
    }
}

impl Finetune {
    /// What a user should be told about the data and the device, a line each.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The steps of the whole run.
    pub fn steps(&self) -> usize {
        self.schedule.steps()
    }

    /// Those that have been taken, also before a checkpoint that it resumed from.
    pub fn steps_done(&self) -> usize {
        self.done
    }

    /// Takes the next step, if there is one. After an error, only a checkpoint can continue the run.
    pub fn step(&mut self) -> Result<Option<TrainingStep>> {
        if self.done >= self.steps() {
            return Ok(None);
        }
        self.look_ahead()?;
        let (rate, mut batches) = (self.schedule.rate(self.done), self.schedule.batches(self.done));
        let targets = batches.iter().map(|(_, batch)| self.terms(batch)).sum();
        let (update, last) = (Update { rate, number: self.done + 1, targets }, batches.len() - 1);
        let (mut total, mut tokens) = (0.0, 0);
        for (index, (number, batch)) in batches.iter_mut().enumerate() {
            let of_pairs = self.preference.as_ref().map(|it| it.weigh(&mut *self.trainer, *number, batch));
            let of_pairs = of_pairs.transpose().map_err(Error::backend)?;
            let losses =
                self.trainer.step(Batch(batch), (index == last).then_some(update)).map_err(Error::backend)?;
            total += of_pairs.unwrap_or_else(|| sum(&losses));
            tokens += losses.len();
        }
        let loss = total / targets as f64;
        if !loss.is_finite() {
            return Err(diverged());
        }
        self.done += 1;
        let ends_epoch = self.done.is_multiple_of(self.schedule.steps_per_epoch());
        Ok(Some(TrainingStep { loss, learning_rate: rate, tokens, ends_epoch }))
    }

    /// The mean loss on what is never trained on: the data of [`TrainingSet::hold_out`], or else a twentieth
    /// of the examples, up to 200. With fewer than 20 examples there is then none.
    pub fn held_out_loss(&mut self) -> Result<Option<f64>> {
        if let Some(preference) = &mut self.preference {
            let unknown =
                Vec::from_iter(self.schedule.held_out().filter(|(number, _)| !preference.knows(*number)));
            preference.find_references(&mut *self.trainer, &unknown).map_err(Error::backend)?;
        }
        let (mut total, mut count) = (0.0, 0);
        for (number, mut batch) in self.schedule.held_out() {
            let loss = match &self.preference {
                Some(preference) => preference.weigh(&mut *self.trainer, number, &mut batch),
                None => self.trainer.losses(Batch(&batch)).map(|losses| sum(&losses)),
            };
            total += loss.map_err(Error::backend)?;
            count += self.terms(&batch);
        }
        Ok((count > 0).then(|| total / count as f64))
    }

    /// Writes the adapter as it stands, in llama.cpp's format, whole or not at all.
    pub fn save_adapter(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (values, model) = (self.sound_state()?.values, &self.model);
        let (metadata, tensors) =
            parameters::file_contents(model.file(), &model.info().architecture, &self.graph, &values);
        dacapo_gguf::write(path, &metadata, &tensors).map_err(|error| Error::Storage(error.to_string()))
    }

    /// Writes all that [`resume`](Self::resume) needs, whole or not at all.
    pub fn save_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let state = self.sound_state()?;
        checkpoint::write(path.as_ref(), &self.identity, self.done, &state)
    }

    /// Goes on from a checkpoint exactly as if nothing had come between. One of another model, data, starting
    /// adapter or options is refused.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let len = self.graph.parameter_ranges().last().map_or(0, |(_, range)| range.end);
        let (done, state) = checkpoint::read(path.as_ref(), &self.identity, len)?;
        self.trainer.restore(state).map_err(Error::backend)?;
        self.done = done;
        Ok(())
    }

    /// Times each kernel of a step on a GPU. Other devices list nothing.
    pub fn profile(mut self) -> Result<Vec<Task>> {
        let tasks = self.trainer.profile(Batch(&self.schedule.batches(0)[0].1)).map_err(Error::backend)?;
        Ok(tasks.into_iter().map(Task::new).collect())
    }

    /// What the loss of a batch is the mean over: its learned tokens, or its pairs.
    fn terms(&self, batch: &[Example]) -> usize {
        if self.preference.is_some() {
            batch.len() / 2
        } else {
            batch.iter().map(Example::target_count).sum()
        }
    }

    /// Makes sure that DPO has its reference for this step's batches. It looks ahead within the epoch.
    fn look_ahead(&mut self) -> Result<()> {
        let Some(preference) = &mut self.preference else { return Ok(()) };
        let (end, mut unknown) =
            ((self.done + 1).next_multiple_of(self.schedule.steps_per_epoch()), Vec::new());
        for step in self.done..end {
            unknown.extend(
                self.schedule.batches(step).into_iter().filter(|(number, _)| !preference.knows(*number)),
            );
            if unknown.is_empty() || unknown.len() >= LOOKAHEAD {
                break;
            }
        }
        preference.find_references(&mut *self.trainer, &unknown).map_err(Error::backend)
    }

    fn sound_state(&mut self) -> Result<TrainingState> {
        let state = self.trainer.state().map_err(Error::backend)?;
        if state.values.iter().all(|value| value.is_finite()) { Ok(state) } else { Err(diverged()) }
    }
}

impl std::fmt::Debug for Finetune {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Finetune")
            .field("steps", &self.steps())
            .field("done", &self.done)
            .finish_non_exhaustive()
    }
}

fn sum(losses: &[f32]) -> f64 {
    losses.iter().copied().map(f64::from).sum()
}

fn diverged() -> Error {
    Error::Invalid(
        "training has reached numbers that are NaN or infinite; lower the learning rate (-lr)".into(),
    )
}
