//! Brings one file into the cache: resumed, verified, and named only when whole.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::thread::sleep;

use sha1::Sha1;
use sha2::digest::DynDigest;
use sha2::{Digest, Sha256};

use crate::cache::{Cache, create_parent, size};
use crate::client::{Client, PAUSES, RemoteFile};
use crate::{Error, Progress, Result, Stage};

const BUFFER_BYTES: usize = 1 << 18;

pub fn fetch(
    client: &Client,
    cache: &Cache,
    commit: &str,
    file: &RemoteFile,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let is_linked = || cache.has_linked(commit, file);
    if is_linked() {
        return Ok(());
    }
    let mut report = |stage, done| progress(Progress { stage, name: &file.path, done, total: file.size });
    // The hub hides the hashes of a gated repository from those without access.
    let hash = file.hash.as_deref().ok_or_else(|| client.gated())?;
    let _lock = cache.lock(hash, || report(Stage::Wait, 0))?;
    if is_linked() {
        return Ok(());
    }

    let blob = cache.blob(hash);
    if size(&blob) != Some(file.size) {
        let path = blob.with_extension("incomplete");
        // A truncated blob is resumed like any partial download. The checksum shows whether its start was sound.
        if size(&blob) > size(&path) && !blob.is_symlink() {
            fs::rename(&blob, &path).map_err(Error::cache(&path))?;
        }
        let mut partial = Partial::open(&path, file.size, hash).map_err(Error::cache(&path))?;
        let mut complete = |partial: &mut Partial| {
            partial.complete(client, commit, &file.path, &mut |done| report(Stage::Download, done))
        };
        let resumed = partial.len > 0;
        complete(&mut partial)?;
        if resumed && !partial.is_intact() {
            // The damage may lie in what an earlier run left.
            partial.restart().map_err(Error::cache(&path))?;
            complete(&mut partial)?;
        }
        if !partial.is_intact() {
            fs::remove_file(&path).map_err(Error::cache(&path))?;
            return Err(Error::Checksum(file.path.clone()));
        }
        partial.file.sync_all().and_then(|()| fs::rename(&path, &blob)).map_err(Error::cache(&blob))?;
    }
    cache.link(commit, &file.path, hash)
}

/// The first `len` bytes of a file of `size`, and their hash so far.
struct Partial<'a> {
    path: &'a Path,
    file: File,
    len: u64,
    size: u64,
    hasher: Box<dyn DynDigest>,
    expected: &'a str,
}

impl<'a> Partial<'a> {
    fn open(path: &'a Path, size: u64, expected: &'a str) -> io::Result<Self> {
        create_parent(path)?;
        // Windows cannot empty a file that is opened for appending.
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let mut partial = Self { path, file, len: 0, size, hasher: hasher(expected, size), expected };
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = partial.file.read(&mut buffer)? {
            partial.count(&buffer[..count]);
        }
        Ok(partial)
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.len += bytes.len() as u64;
    }

    fn restart(&mut self) -> io::Result<()> {
        (self.len, self.hasher) = (0, hasher(self.expected, self.size));
        self.file.set_len(0).and_then(|()| self.file.rewind())
    }

    fn is_intact(&self) -> bool {
        let hash: String =
            self.hasher.box_clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        hash.eq_ignore_ascii_case(self.expected)
    }

    /// Reconnects for as long as that gets further.
    fn complete(
        &mut self,
        client: &Client,
        commit: &str,
        name: &str,
        report: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let (mut furthest, mut pauses) = (self.len, PAUSES.into_iter());
        while self.len < self.size {
            let outcome = self.append(client, commit, name, report);
            if self.len > furthest {
                (furthest, pauses) = (self.len, PAUSES.into_iter());
            }
            match outcome {
                Err(error @ Error::Network { .. }) => sleep(pauses.next().ok_or(error)?),
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn append(
        &mut self,
        client: &Client,
        commit: &str,
        name: &str,
        report: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let (body, start) = client.open(commit, name, self.len)?;
        if start == 0 {
            self.restart().map_err(Error::cache(self.path))?;
        }
        report(self.len);
        let (mut body, mut buffer) = (body.take(self.size - self.len), vec![0; BUFFER_BYTES]);
        while self.len < self.size {
            let count = body.read(&mut buffer).map_err(|cause| client.unreachable(cause))?;
            if count == 0 {
                return Err(client.unreachable("the download ended early"));
            }
            if let Err(cause) = self.file.write_all(&buffer[..count]) {
                // Kept, the part would leave the disk full for every other program.
                let _ = fs::remove_file(self.path);
                return Err(Error::cache(self.path)(cause));
            }
            self.count(&buffer[..count]);
            report(self.len);
        }
        Ok(())
    }
}

/// Large files are known by their SHA-256, and the others by their id in Git.
fn hasher(expected: &str, size: u64) -> Box<dyn DynDigest> {
    if expected.len() == 64 {
        Box::new(Sha256::new())
    } else {
        Box::new(Sha1::new_with_prefix(format!("blob {size}\0")))
    }
}
