//! Compiled kernels on disk. An entry that is missing, damaged or cannot be written only costs a compilation.

use std::io::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

pub fn kernel_folder() -> Option<PathBuf> {
    Some(dacapo_graph::cache_folder()?.join("kernels"))
}

/// A file name that changes with any of `inputs`.
pub fn name_for(inputs: &[&str]) -> String {
    format!("{:x}", Sha256::digest(inputs.join("\0")))
}

pub fn read(path: &Path) -> Option<Vec<u8>> {
    let file = std::fs::read(path).ok()?;
    let (checksum, contents) = file.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(contents)[..] == *checksum).then(|| contents.to_vec())
}

pub fn write(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&Sha256::digest(contents))?;
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_damaged_entry_reads_as_missing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new").join("entry");
        super::write(&path, b"machine code").unwrap();
        assert_eq!(super::read(&path).unwrap(), b"machine code");
        let file = std::fs::read(&path).unwrap();
        for kept in [0, 10, file.len() - 1] {
            std::fs::write(&path, &file[..kept]).unwrap();
            assert_eq!(super::read(&path), None);
        }
    }
}
