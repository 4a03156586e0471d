//! From a model's name to a path: the cache first, then the network, then whatever the cache has.

use std::path::PathBuf;
use std::time::Duration;

use dacapo_convert::{Options, OutType, SMALL_FILES};

use crate::cache::{Cache, create_parent};
use crate::choice::{Choice, has_checkpoint};
use crate::client::{Client, Listing};
use crate::{Error, ModelName, Repo, Result, download};

/// Where models come from and where they go.
#[derive(Clone)]
pub struct Hub {
    pub cache: PathBuf,
    /// Without a final slash.
    pub endpoint: String,
    pub token: Option<String>,
    /// How long the server may stay silent.
    pub timeout: Duration,
    pub offline: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Another process is at work on the same file.
    Wait,
    Download,
    Convert,
}

/// How far the work on the file `name` has come, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub stage: Stage,
    pub name: &'a str,
    pub done: u64,
    pub total: u64,
}

impl Hub {
    /// The path of the model's GGUF file, or of its first part. Downloads or converts it if need be.
    pub fn model(&self, model: &ModelName, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        let mut job = Job::new(self, &model.repo, progress);
        let commits = job.cache.commits();
        if let Some(path) = commits.iter().find_map(|commit| job.ready(model, commit)) {
            return Ok(path);
        }
        let listing = match job.list(&model.to_string()) {
            Ok(listing) => listing,
            Err(error) => {
                let cached = |commit| Some((commit, Choice::new(model, &job.cache.present(commit)).ok()?));
                let (commit, choice) = commits.iter().map(String::as_str).find_map(cached).ok_or(error)?;
                return job.finish(commit, &choice);
            }
        };
        let choice = Choice::new(model, &paths(&listing))?;
        match &choice {
            Choice::Gguf(parts) => job.download(&listing, |path| parts.iter().any(|part| part == path))?,
            Choice::Convert(_) => job.download_checkpoint(&listing)?,
        }
        job.cache.advance(&listing.commit)?;
        job.finish(&listing.commit, &choice)
    }

    /// The folder of the repository's safetensors checkpoint, at its latest commit that can be had.
    pub fn checkpoint(&self, repo: &Repo, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        let mut job = Job::new(self, repo, progress);
        let commit = match job.list(&repo.to_string()) {
            Ok(listing) if !has_checkpoint(&paths(&listing)) => {
                return Err(Error::NoCheckpoint(repo.clone()));
            }
            Ok(listing) => {
                job.download_checkpoint(&listing)?;
                job.cache.advance(&listing.commit)?;
                listing.commit
            }
            Err(error) => job
                .cache
                .commits()
                .into_iter()
                .find(|commit| has_checkpoint(&job.cache.present(commit)))
                .ok_or(error)?,
        };
        Ok(job.cache.snapshot(&commit))
    }
}

struct Job<'a> {
    repo: &'a Repo,
    offline: bool,
    cache: Cache,
    client: Client<'a>,
    progress: &'a mut dyn FnMut(Progress),
}

impl<'a> Job<'a> {
    fn new(hub: &'a Hub, repo: &'a Repo, progress: &'a mut dyn FnMut(Progress)) -> Self {
        let (cache, client) = (Cache::new(&hub.cache, repo), Client::new(hub, repo));
        Self { repo, offline: hub.offline, cache, client, progress }
    }

    /// The model, if it is whole in the cache and the network could suggest no other file of `commit`.
    fn ready(&self, model: &ModelName, commit: &str) -> Option<PathBuf> {
        let choice = match self.cache.listed(commit) {
            Some(files) => Choice::new(model, &files).ok()?,
            None => Choice::new(model, &self.cache.present(commit))
                .ok()
                .filter(|choice| choice.is_certain(model))?,
        };
        let files = self.files(commit, &choice);
        files.iter().all(|path| path.is_file()).then(|| files[0].clone())
    }

    fn files(&self, commit: &str, choice: &Choice) -> Vec<PathBuf> {
        match choice {
            Choice::Gguf(parts) => parts.iter().map(|part| self.cache.snapshot(commit).join(part)).collect(),
            Choice::Convert(out_type) => vec![self.cache.converted(commit, *out_type)],
        }
    }

    fn list(&self, wanted: &str) -> Result<Listing> {
        if self.offline { Err(Error::Offline(wanted.into())) } else { self.client.list() }
    }

    fn download(&mut self, listing: &Listing, wanted: impl Fn(&str) -> bool) -> Result<()> {
        self.cache.record(listing)?;
        let mut files = listing.files.iter().filter(|file| wanted(&file.path));
        files.try_for_each(|file| {
            download::fetch(&self.client, &self.cache, &listing.commit, file, self.progress)
        })
    }

    /// The small files come first: they show whether the weights are worth downloading.
    fn download_checkpoint(&mut self, listing: &Listing) -> Result<()> {
        let snapshot = self.cache.snapshot(&listing.commit);
        self.download(listing, |path| SMALL_FILES.contains(&path))?;
        dacapo_convert::check(&snapshot)?;
        let weights = dacapo_convert::weight_files(&snapshot, &paths(listing))?;
        self.download(listing, |path| weights.iter().any(|name| name == path))
    }

    /// Makes the model from files that are in the cache.
    fn finish(&mut self, commit: &str, choice: &Choice) -> Result<PathBuf> {
        if let Choice::Convert(out_type) = choice {
            self.convert(commit, *out_type)?;
        }
        Ok(self.files(commit, choice).swap_remove(0))
    }

    fn convert(&mut self, commit: &str, out_type: OutType) -> Result<()> {
        let (name, out) = (self.repo.name(), self.cache.converted(commit, out_type));
        let mut report = |stage, done, total| (self.progress)(Progress { stage, name, done, total });
        let _lock = self.cache.lock("convert", || report(Stage::Wait, 0, 0))?;
        if !out.is_file() {
            create_parent(&out).map_err(Error::cache(&out))?;
            let options = Options { out_type, name: Some(name.into()) };
            let mut report = |done, total| report(Stage::Convert, done, total);
            dacapo_convert::convert(&self.cache.snapshot(commit), &out, &options, &mut report)?;
        }
        Ok(())
    }
}

fn paths(listing: &Listing) -> Vec<String> {
    listing.files.iter().map(|file| file.path.clone()).collect()
}
