//! A model's vision tower.

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use dacapo_gguf::Gguf;
use dacapo_graph::{Backend, Graph, Mask};
use dacapo_models::ImageInputs;
use dacapo_models::towers::Tower;

use super::device::{self, Device, Opened};
use super::image::Image;
use super::{Model, ModelOptions};
use crate::error::{Error, Result};

/// So many images are remembered to be sound.
const MAX_CHECKED: usize = 4096;

pub(crate) struct Vision {
    pub tower: Tower,
    pub inputs: ImageInputs,
    /// Whether the tokens of a view see each other in the model, so that they must be in one step.
    pub bidirectional: bool,
    /// The CPU, if the tower is to run there and the model does not.
    host: Option<Opened>,
    checked: Mutex<HashSet<[u8; 32]>>,
}

/// The tower that the options name, and the model's file with the inputs for it.
pub(super) fn open_tower(file: &Gguf, options: &ModelOptions) -> Result<Option<(Gguf, Tower)>> {
    let Some(path) = &options.mmproj else { return Ok(None) };
    let tower = read_tower(path, options)?;
    Ok(Some((tower.attach(file).map_err(|error| unusable(path, error))?, tower)))
}

fn read_tower(path: &Path, options: &ModelOptions) -> Result<Tower> {
    Tower::new(&Gguf::open(path).map_err(Error::model)?, options.image_tokens)
        .map_err(|error| unusable(path, error))
}

fn unusable(path: &Path, error: dacapo_models::Error) -> Error {
    Error::Model(format!("cannot use {}: {error}", path.display()))
}

impl Vision {
    pub(super) fn new(
        tower: Tower,
        file: &Gguf,
        graph: &Graph,
        own: &Opened,
        options: &ModelOptions,
    ) -> Result<Self> {
        let is_apart = options.mmproj_on_cpu && own.info.device != Device::Cpu;
        Ok(Self {
            tower,
            inputs: ImageInputs::new(file, graph).map_err(Error::model)?,
            bidirectional: graph.nodes.iter().any(|node| node.op.extras().mask == Mask::BySpan),
            host: is_apart.then(|| device::open_cpu(options.usage)).transpose()?,
            checked: Mutex::default(),
        })
    }

    pub fn backend<'a>(&'a self, model: &'a Model) -> &'a dyn Backend {
        self.host.as_ref().unwrap_or(&model.0.device).backend.as_ref()
    }

    /// What a session's tower takes of the memory of the model's device.
    pub fn device_bytes(&self, model: &Model, deterministic: bool) -> Result<u64> {
        let on_device = self.tower.graphs(deterministic).into_iter().filter(|_| self.host.is_none());
        let needs = on_device.map(|(graph, limits)| self.backend(model).memory_needs(graph, &limits));
        needs.map(|needs| needs.map(|it| it.weights + it.caches + it.scratch).map_err(Error::backend)).sum()
    }

    /// Refuses an image that cannot be decoded. A chat sends its images again with each turn, so each is tried once.
    pub fn check(&self, image: &Image) -> Result<()> {
        let checked = || self.checked.lock().unwrap_or_else(PoisonError::into_inner);
        if !checked().contains(&image.digest) {
            image.decode()?;
            let mut checked = checked();
            if checked.len() >= MAX_CHECKED {
                checked.clear();
            }
            checked.insert(image.digest);
        }
        Ok(())
    }
}
