//! Finds a GGUF, which may be in several shards.

use std::path::Path;

use crate::{Error, Repo, Result, checkpoint::formats::gguf::Gguf, model::Bytes};

/// The names that a repository's file of some type may have. The hub is asked only about files by name,
/// so these are the ways in which the well-known publishers make one from the repository's.
pub(in crate::checkpoint) fn names_on_hub(id: &str, tag: &str) -> Vec<String> {
    if tag.ends_with(".gguf") {
        return vec![tag.into()];
    }
    let name = id.rsplit('/').next().unwrap_or(id);
    let stem = ["-GGUF", "-gguf"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
    let names = ['-', '.'].map(|joint| format!("{stem}{joint}{}.gguf", tag.to_uppercase()));
    let lower_case = names.each_ref().map(|name| name.to_lowercase());
    [names, lower_case].concat()
}

impl Repo {
    /// The GGUF that this names, if it names one, with the tensors of all its shards.
    pub(crate) fn open_gguf(&self, open: fn(&Path) -> Result<Bytes>) -> Result<Option<Gguf>> {
        let Some(names) = self.gguf_names() else { return Ok(None) };
        let read = |names: &[String]| {
            let names = Vec::from_iter(names.iter().map(String::as_str));
            let Some((index, path)) = self.find_any(&names)? else {
                let problem = format!(
                    "there is no {}. On the hub, a file's own name may follow the colon",
                    names.join(", nor ")
                );
                return Err(Error::file(self.location(), problem));
            };
            Ok((index, Gguf::parse(&path, &open(&path)?)?))
        };
        let (index, mut gguf) = read(names)?;
        let count = gguf.setting("split.count").as_u64().unwrap_or(1);
        let ending = |number| format!("-{number:05}-of-{count:05}.gguf");
        for number in 2..=count {
            let Some(stem) = names[index].strip_suffix(&ending(1)) else {
                let problem = format!(
                    "this is one of {count} shards; give the one that ends in {}",
                    ending(1)
                );
                return Err(Error::file(&gguf.path, problem));
            };
            gguf.tensors.extend(read(&[format!("{stem}{}", ending(number))])?.1.tensors);
        }
        Ok(Some(gguf))
    }
}
