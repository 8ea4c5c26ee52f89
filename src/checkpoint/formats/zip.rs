//! The entries of a mapped zip archive, which is what `torch.save` and `numpy.savez` write.

use std::{collections::BTreeMap, path::Path};

use rawzip::{CompressionMethod, ZipArchive};

use super::{copies::CopyBudget, stored::cut_off};
use crate::{Error, Result, limits, model::Bytes};

/// The most entries in one archive. A checkpoint has one for each tensor.
const ENTRIES: usize = 1 << 18;

/// The first bytes of an archive that is not empty.
pub(super) const MAGIC: &[u8] = b"PK\x03\x04";

/// An archive's directory. No entry's data is read until it is asked for.
pub(super) struct Archive<'a> {
    path: &'a Path,
    file: &'a Bytes,
    archive: rawzip::ZipSliceArchive<&'a [u8]>,
    entries: BTreeMap<String, Entry>,
}

struct Entry {
    location: rawzip::ZipArchiveEntryWayfinder,
    method: CompressionMethod,
    is_encrypted: bool,
}

impl<'a> Archive<'a> {
    pub fn open(path: &'a Path, file: &'a Bytes) -> Result<Self> {
        // The directory is at the end, so it is what an unfinished download lacks.
        let damaged =
            |error| cut_off(path, format_args!("its zip directory is unreadable ({error})"));
        let archive = ZipArchive::from_slice(file.get()).map_err(damaged)?;
        let mut entries = BTreeMap::new();
        for (index, record) in archive.entries().enumerate() {
            let shown = path.display();
            let count = format_args!("the number of entries in {shown}");
            limits::check(count, index + 1, ENTRIES)?;
            let record = record.map_err(damaged)?;
            let name = String::from_utf8_lossy(record.file_path().as_bytes()).into_owned();
            let entry = Entry {
                location: record.wayfinder(),
                method: record.compression_method(),
                is_encrypted: record.flags().is_encrypted(),
            };
            if entries.insert(name.clone(), entry).is_some() {
                return Err(Error::file(path, format!("the archive holds {name:?} twice")));
            }
        }
        Ok(Self { path, file, archive, entries })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// An entry's bytes: a part of the mapped file, or a copy if the entry is compressed. Only a
    /// copy has its checksum tested, since testing a mapped entry would read all of it.
    pub fn read(&self, name: &str, budget: &mut CopyBudget) -> Result<Bytes> {
        let damaged = |problem: &dyn std::fmt::Display| {
            cut_off(self.path, format_args!("its entry {name:?} is unreadable ({problem})"))
        };
        let entry = self.entries.get(name).ok_or_else(|| damaged(&"it is missing"))?;
        let contents = self.archive.get_entry(entry.location).map_err(|error| damaged(&error))?;
        if entry.is_encrypted {
            return Err(Error::file(self.path, format!("its entry {name:?} is encrypted")));
        }
        match entry.method {
            CompressionMethod::STORE => {
                let start = contents.compressed_data_range().0 as usize;
                Ok(self
                    .file
                    .part(start, contents.data().len())
                    .ok_or_else(|| damaged(&"too short"))?)
            }
            CompressionMethod::DEFLATE => {
                // Entries may overlap, so their input counts too, or it could be read without end.
                budget.spend(self.path, contents.data().len())?;
                let claimed = contents.claim_verifier();
                let size = usize::try_from(claimed.uncompressed_size).unwrap_or(usize::MAX);
                let mut inflated = budget.allocate(self.path, size)?;
                let input = std::iter::once(contents.data());
                let written = miniz_oxide::inflate::decompress_slice_iter_to_slice(
                    &mut inflated,
                    input,
                    false,
                    true,
                );
                if written != Ok(size) || rawzip::crc32(&inflated) != claimed.crc {
                    return Err(damaged(&"its size or checksum is wrong"));
                }
                Ok(Bytes::owning(inflated))
            }
            method => {
                let problem = format!(
                    "its entry {name:?} is compressed with {method}; expected Deflate or no compression"
                );
                Err(Error::file(self.path, problem))
            }
        }
    }
}
