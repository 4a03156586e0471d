//! An architecture's metadata, checked as it is read.

use dacapo_gguf::{FromValue, Metadata, Value};

use crate::{Error, Result};

/// No size is larger, so the product of two cannot overflow.
const LARGEST: usize = 1 << 30;

/// Keys are named without the architecture. Within a block, an array gives that block's element.
#[derive(Clone, Copy)]
pub struct Keys<'g> {
    metadata: &'g Metadata,
    architecture: &'g str,
    block: Option<usize>,
}

impl<'g> Keys<'g> {
    pub fn new(metadata: &'g Metadata, architecture: &'g str) -> Self {
        Self { metadata, architecture, block: None }
    }

    pub fn of_block(self, block: usize) -> Self {
        Self { block: Some(block), ..self }
    }

    pub fn get<T: for<'a> FromValue<'a>>(self, key: &str) -> Result<Option<T>> {
        let (Some(Value::Array(array)), Some(block)) = (self.value(key), self.block) else {
            return Ok(self.metadata.get(&self.full(key))?);
        };
        let element = array.iter().nth(block).and_then(|element| T::from_value(&element));
        element.map(Some).ok_or_else(|| self.wrong(key, format!("{} for each block", T::expected())))
    }

    pub fn is_array(self, key: &str) -> bool {
        matches!(self.value(key), Some(Value::Array(_)))
    }

    /// A whole number above zero.
    pub fn size(self, key: &str) -> Result<usize> {
        self.size_up_to(key, LARGEST)
    }

    pub fn size_up_to(self, key: &str, limit: usize) -> Result<usize> {
        self.optional_size(key, limit)?.ok_or_else(|| self.missing(key))
    }

    pub fn size_or(self, key: &str, default: usize) -> Result<usize> {
        Ok(self.optional_size(key, LARGEST)?.unwrap_or(default))
    }

    fn optional_size(self, key: &str, limit: usize) -> Result<Option<usize>> {
        self.checked(key, |size| (1..=limit).contains(size), &format!("an integer from 1 to {limit}"))
    }

    /// A whole number that may be zero.
    pub fn count_or(self, key: &str, default: usize) -> Result<usize> {
        let count =
            self.checked(key, |&count| count <= LARGEST, &format!("an integer from 0 to {LARGEST}"))?;
        Ok(count.unwrap_or(default))
    }

    /// A finite number above zero.
    pub fn positive(self, key: &str) -> Result<Option<f32>> {
        self.checked(key, |number: &f32| number.is_normal() && *number > 0.0, "a number above zero")
    }

    /// A cap or a factor, which zero switches off.
    pub fn switch(self, key: &str, default: Option<f32>) -> Result<Option<f32>> {
        match self.get(key)? {
            None => Ok(default),
            Some(0.0_f32) => Ok(None),
            Some(_) => self.positive(key),
        }
    }

    /// Refuses a value that `is_valid` does not accept.
    pub fn checked<T: for<'a> FromValue<'a>>(
        self,
        key: &str,
        is_valid: impl Fn(&T) -> bool,
        expected: &str,
    ) -> Result<Option<T>> {
        match self.get(key)? {
            Some(value) if !is_valid(&value) => Err(self.wrong(key, expected)),
            value => Ok(value),
        }
    }

    pub fn wrong(self, key: &str, expected: impl Into<String>) -> Error {
        let found = self.value(key).map_or_else(|| "absent".into(), Value::to_string);
        dacapo_gguf::Error::WrongType { key: self.full(key), expected: expected.into(), found }.into()
    }

    pub fn missing(self, key: &str) -> Error {
        dacapo_gguf::Error::MissingKey { key: self.full(key) }.into()
    }

    fn value(self, key: &str) -> Option<&'g Value> {
        self.metadata.value(&self.full(key))
    }

    fn full(self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }
}
