//! A base model's log-probabilities, in the file format of llama-perplexity.
//!
//! After the magic come the chunk length, the vocabulary and the number of chunks, and all tokens.
//! Each scored position then has a scale and an offset as f32, and a u16 for each token, padded to
//! an even count.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};

use super::{Corpus, MIN_CHUNK, first_scored};
use crate::output::Output;

const MAGIC: &[u8; 8] = b"_logits_";
/// Log-probabilities further than this below the best one are not told apart.
pub const RANGE: f32 = 16.0;

pub struct Writer(Output);

impl Writer {
    pub fn start(mut file: Output, corpus: &Corpus, vocabulary: usize) -> Result<Self> {
        let counts = [corpus.chunk_len, vocabulary, corpus.tokens.len() / corpus.chunk_len].map(|n| n as u32);
        file.write(MAGIC)?;
        counts.iter().chain(&corpus.tokens).try_for_each(|number| file.write(&number.to_le_bytes()))?;
        Ok(Self(file))
    }

    pub fn write(&mut self, logprobs: &[f32]) -> Result<()> {
        let best = logprobs.iter().copied().fold(f32::MIN, f32::max);
        let offset = logprobs.iter().copied().fold(f32::MAX, f32::min).max(best - RANGE);
        let scale = (best - offset) / f32::from(u16::MAX);
        let mut codes =
            Vec::from_iter(logprobs.iter().map(|x| (((x - offset) / scale + 0.5) as u16).to_le_bytes()));
        codes.resize(codes.len().next_multiple_of(2), [0; 2]);
        self.0.write([scale, offset].map(f32::to_le_bytes).as_flattened())?;
        self.0.write(codes.as_flattened())
    }

    pub fn finish(self) -> Result<()> {
        self.0.finish()
    }
}

pub struct Reader {
    file: BufReader<File>,
    vocabulary: usize,
}

impl Reader {
    pub fn open(path: &Path, vocabulary: usize) -> Result<(Self, Corpus)> {
        Self::read_header(path, vocabulary).map_err(|error| {
            anyhow!("cannot read {}: {error}; save it again, without --kl-divergence", path.display())
        })
    }

    fn read_header(path: &Path, vocabulary: usize) -> Result<(Self, Corpus)> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        let mut reader = Self { file: BufReader::new(file), vocabulary };
        ensure!(reader.bytes().is_ok_and(|magic| magic == *MAGIC), "it is no file of log-probabilities");
        let [chunk_len, width, chunks] =
            [reader.number()?, reader.number()?, reader.number()?].map(|n| n as usize);
        ensure!(width == vocabulary, "it is for a vocabulary of {width}, and the model has {vocabulary}");
        ensure!(chunk_len >= MIN_CHUNK && chunks > 0, "it has no scored tokens");
        let rows = (chunk_len - first_scored(chunk_len) - 1) as u128;
        let chunk_bytes = 4 * chunk_len as u128 + rows * (8 + 2 * width.next_multiple_of(2) as u128);
        ensure!(u128::from(size) == 20 + chunks as u128 * chunk_bytes, "it is truncated or damaged");
        let tokens = (0..chunks * chunk_len).map(|_| reader.number()).collect::<io::Result<_>>()?;
        Ok((reader, Corpus { tokens, chunk_len }))
    }

    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.file.read_exact(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self) -> io::Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    /// The next position's log-probabilities.
    pub fn read(&mut self) -> Result<Vec<f32>> {
        let (scale, offset) = (f32::from_le_bytes(self.bytes()?), f32::from_le_bytes(self.bytes()?));
        let mut codes = vec![[0; 2]; self.vocabulary.next_multiple_of(2)];
        self.file.read_exact(codes.as_flattened_mut())?;
        Ok(codes[..self.vocabulary]
            .iter()
            .map(|&code| f32::from(u16::from_le_bytes(code)) * scale + offset)
            .collect())
    }
}
