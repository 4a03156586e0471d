//! A bounds-checked cursor over a file's header.

use crate::bytes::Bytes;
use crate::error::Problem;
use crate::limits;

pub struct Reader<'a> {
    bytes: &'a Bytes,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a Bytes) -> Self {
        Self { bytes, rest: bytes }
    }

    pub fn position(&self) -> usize {
        self.bytes.len() - self.rest.len()
    }

    /// What has been read from `start` on.
    pub fn since(&self, start: usize) -> Bytes {
        self.bytes.slice(start..self.position())
    }

    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Problem> {
        let taken = self.rest.split_off(..len);
        taken.ok_or_else(|| Problem::Truncated { size: self.bytes.len(), within: "its header".into() })
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        Ok(self.take(N)?.try_into().expect("took N bytes"))
    }

    pub fn u32(&mut self) -> Result<u32, Problem> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Problem> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn count(&mut self, what: &'static str, limit: u64) -> Result<usize, Problem> {
        Problem::check_limit(what, self.u64()?, limit)
    }

    pub fn string(&mut self) -> Result<&'a [u8], Problem> {
        let len = self.count("the length of a string", limits::STRING_BYTES)?;
        self.take(len)
    }

    /// A key or a tensor's name. These are shown to the user, so they may hold no control codes.
    pub fn name(&mut self) -> Result<&'a str, Problem> {
        let len = self.count("the length of a name", limits::NAME_BYTES)?;
        let name = str::from_utf8(self.take(len)?).ok().filter(|name| !name.contains(char::is_control));
        name.ok_or_else(|| Problem::Damaged("a key or tensor name is not text".into()))
    }
}
