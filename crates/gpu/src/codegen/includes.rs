//! Source files that are built into the program, and the expansion of their includes.

use std::borrow::Cow;

/// Each file's path within its language's folder, and its text.
pub struct Files {
    pub all: &'static [(&'static str, &'static str)],
    /// Of those that have an entry point.
    pub extension: &'static str,
}

macro_rules! files {
    ($folder:literal, $extension:literal: $($path:literal)*) => {
        $crate::codegen::includes::Files {
            all: &[$(($path, include_str!(concat!("../../../kernels/", $folder, "/", $path)))),*],
            extension: $extension,
        }
    };
}
pub(super) use files;

impl Files {
    /// Each kernel's name and path.
    pub fn kernels(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let name = |path: &'static str| path.rsplit('/').next()?.strip_suffix(self.extension);
        self.all.iter().filter_map(move |&(path, _)| Some((name(path)?, path)))
    }

    pub fn path_of(&self, kernel: &str) -> &'static str {
        self.kernels().find(|&(name, _)| name == kernel).expect("every kernel's file is listed").1
    }

    pub fn read(&self, path: &str) -> &'static str {
        self.all.iter().find(|&&(known, _)| known == path).expect("kernels include only listed files").1
    }
}

/// Appends a file with its includes expanded, each at most once. The result needs no include path, and the disk
/// cache can use it as its key.
pub fn expand(
    path: &str,
    read: &impl Fn(&str) -> Cow<'static, str>,
    seen: &mut Vec<String>,
    text: &mut String,
) {
    if seen.iter().any(|earlier| earlier == path) {
        return;
    }
    seen.push(path.into());
    for line in read(path).lines().filter(|line| *line != "#pragma once") {
        match line.strip_prefix("#include \"") {
            Some(included) => expand(included.trim_end_matches('"'), read, seen, text),
            None => text.extend([line, "\n"]),
        }
    }
}
