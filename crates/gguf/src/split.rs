//! The names of a split model's files.

/// A name of the form `STEM-00002-of-00003.gguf`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SplitName<'a> {
    pub stem: &'a str,
    /// Counted from 1.
    pub number: usize,
    pub count: usize,
}

impl<'a> SplitName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let split = Self { stem, number: number.parse().ok()?, count: count.parse().ok()? };
        (split.part(split.number) == name).then_some(split)
    }

    /// The name of another part of the same model.
    pub fn part(&self, number: usize) -> String {
        format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count)
    }
}
