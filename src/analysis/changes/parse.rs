//! From the words `VERB SITE PARTS [key=value …]` to an instruction.

use std::{collections::BTreeMap, path::PathBuf, str::FromStr};

use super::{
    Instruction, SiteName, Sites,
    features::Features,
    instruction::{Action, VectorFile},
};
use crate::{At, Error, Result, Selection, SiteKind, error::ensure, limits};

const KEYS: [&str; 9] =
    ["at", "keys", "by", "file", "vectors", "subspace", "from", "label", "transcoders"];
const EXAMPLE: &str = "such as \"zero head 9.9,9.6 at=-1\"";

impl FromStr for Instruction {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (words, mut values) = split_keys(text)?;
        let (verb, rest) = first_word(words);
        let (site, parts) = first_word(rest);
        ensure!(!site.is_empty(), "expected a verb, a site and its parts, {EXAMPLE}");

        let verb = verb.to_lowercase().replace('_', "-");
        if site.eq_ignore_ascii_case("feature") {
            return of_features(text, &verb, parts, values);
        }
        let subspace = values.take("subspace").map(path_of).transpose()?;
        let action = match &*verb {
            "project-out" if subspace.is_some() && !values.0.contains_key("file") => Action::Zero,
            "interchange" => {
                ensure!(
                    subspace.is_some(),
                    "`interchange` needs `subspace`, as in subspace=basis.npy"
                );
                Action::Corrupt
            }
            _ => action(&verb, &mut values)?,
        };
        let (site, parts) = site_and_parts(site, parts)?;
        let is_attention = matches!(
            site.kind(),
            SiteKind::AttnOut | SiteKind::Z | SiteKind::Pattern | SiteKind::Scores
        );
        ensure!(
            is_attention || !matches!(action, Action::Knockout(_)),
            "a knockout is of `attn` or `head`, not of {site}"
        );
        let factors = match action {
            Action::Scale => values.required("by", &verb, "by=2")?,
            Action::Add(_) => values.take("by").unwrap_or("1"),
            _ => "1",
        };
        let at = values.take("at").map(str::parse).transpose()?.unwrap_or_default();
        if let Some(key) = values.0.keys().next() {
            return Err(Error::Input(format!("`{verb}` takes no `{key}`")));
        }
        let factors = parse_factors(factors)?;
        Ok(Self {
            text: text.trim().into(),
            action,
            site,
            parts,
            at,
            subspace,
            factors,
            targets: None,
        })
    }
}

/// An instruction whose parts are the nodes of an attribution graph.
fn of_features(text: &str, verb: &str, nodes: &str, mut values: Values) -> Result<Instruction> {
    let factors = match verb {
        "zero" => "0",
        "scale" => values.required("by", verb, "by=2")?,
        _ => return Err(Error::Input(format!("a feature takes `zero` or `scale`, not {verb:?}"))),
    };
    let features = Features::parse(nodes, values.take("transcoders"))?;
    if let Some(key) = values.0.keys().next() {
        return Err(Error::Input(format!("`{verb} feature` takes no `{key}`")));
    }
    Ok(Instruction {
        text: text.trim().into(),
        action: Action::Features(features),
        site: SiteKind::MlpPost.into(),
        parts: None,
        at: At::All,
        subspace: None,
        factors: parse_factors(factors)?,
        targets: None,
    })
}

fn action(verb: &str, values: &mut Values) -> Result<Action> {
    Ok(match verb {
        "zero" => Action::Zero,
        "mean" => Action::Mean,
        "corrupt" => Action::Corrupt,
        "scale" => Action::Scale,
        "add" => Action::Add(vector_file(verb, values)?),
        "project-out" => Action::ProjectOut(vector_file(verb, values)?),
        "knockout" => Action::Knockout(values.required("keys", verb, "keys=subject")?.parse()?),
        _ => {
            return Err(Error::Input(format!(
                "there is no verb {verb:?}; the verbs are zero, mean, corrupt, scale, add, \
                 project-out, interchange and knockout"
            )));
        }
    })
}

fn vector_file(verb: &str, values: &mut Values) -> Result<VectorFile> {
    if let Some(path) = values.take("vectors") {
        return Ok(VectorFile {
            path: path_of(path)?,
            layer: None,
            label: None,
            vectors: None,
            is_by_prompt: true,
        });
    }
    let path = path_of(values.required("file", verb, "file=v.json")?)?;
    let layer = values.take("from").map(|layer| {
        let refusal = || format!("`from` takes one layer, counted from 0, not {layer:?}");
        layer.parse().map_err(|_| Error::Input(refusal()))
    });
    let label = values.take("label").map(String::from);
    Ok(VectorFile { path, layer: layer.transpose()?, label, vectors: None, is_by_prompt: false })
}

/// The file that a value names. No shell has expanded a `~`, since it stood inside quotes.
fn path_of(value: &str) -> Result<PathBuf> {
    let path = match value.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => PathBuf::from(value),
    };
    // A value runs up to the next key, so a mistyped key becomes part of the name.
    let last_word = value.rsplit_once(' ').and_then(|(_, word)| word.split_once('='));
    match last_word {
        Some((key, _)) if !path.exists() => Err(unknown_key(key)),
        _ => Ok(path),
    }
}

fn unknown_key(key: &str) -> Error {
    Error::Input(match key.ends_with("..") {
        true => "a range leaves out its end and has no `=`: layers 3 to 5 are 3..6".into(),
        false => format!("there is no key {key:?}; the keys are {}", KEYS.join(", ")),
    })
}

fn site_and_parts(site: &str, parts: &str) -> Result<(SiteName, Option<Selection>)> {
    if site.starts_with("blocks.") {
        let Sites { kind, layers } = site.parse()?;
        ensure!(parts.is_empty(), "{site} names its layer already, so it takes no {parts:?}");
        return Ok((kind.into(), layers.map(|layers| layers.to_string().parse()).transpose()?));
    }
    let site: SiteName = site.parse()?;
    if site.kind().at(0).layer().is_none() {
        ensure!(parts.is_empty(), "{site} lies in no layer, so it takes no {parts:?}");
        return Ok((site, None));
    }
    ensure!(!parts.is_empty(), "say which parts of {site} to change, or `all`, {EXAMPLE}");
    Ok((site, Some(parts.parse()?)))
}

/// Parses one factor, or a list such as `-2,0,1.5`.
///
/// ```
/// assert_eq!(residuum::analysis::changes::parse_factors("-2, 0, 1.5")?, [-2.0, 0.0, 1.5]);
/// # Ok::<(), residuum::Error>(())
/// ```
///
/// # Errors
/// If one is not a finite number, or there are more than [`STEPS`](limits::STEPS).
pub fn parse_factors(text: &str) -> Result<Vec<f32>> {
    limits::check("the number of factors", text.split(',').count(), limits::STEPS)?;
    let factor = |word: &str| word.trim().parse().ok().filter(|factor: &f32| factor.is_finite());
    text.split(',').map(factor).collect::<Option<_>>().ok_or_else(|| {
        Error::Input(format!("expected a finite factor or a list such as 0,1.5,3, not {text:?}"))
    })
}

/// The values that have not been used yet, by key.
struct Values<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Values<'a> {
    fn take(&mut self, key: &str) -> Option<&'a str> {
        self.0.remove(key)
    }

    fn required(&mut self, key: &str, verb: &str, example: &str) -> Result<&'a str> {
        let missing = || Error::Input(format!("`{verb}` needs `{key}`, as in {example}"));
        self.take(key).ok_or_else(missing)
    }
}

/// The words before the first key, and each key's value. A value runs up to the next key, so that a
/// list or a file's name may have spaces in it.
fn split_keys(text: &str) -> Result<(&str, Values<'_>)> {
    let mut rest = text;
    let mut values = BTreeMap::new();
    for (equals, _) in text.match_indices('=').rev() {
        let before = text[..equals].trim_end();
        let Some((start, key)) = before.rsplit_once(char::is_whitespace) else { continue };
        if equals >= rest.len() || !KEYS.contains(&key) {
            continue;
        }
        let value = unquoted(rest[equals + 1..].trim());
        ensure!(!value.is_empty(), "`{key}` has no value");
        ensure!(values.insert(key, value).is_none(), "`{key}` is given twice");
        rest = start;
    }
    // Only a file's name or a label may hold an `=` that belongs to no key.
    let others = values
        .iter()
        .filter(|&(&key, _)| {
            !matches!(key, "file" | "vectors" | "subspace" | "label" | "transcoders")
        })
        .map(|(_, &value)| value);
    if let Some((before, _)) = others.chain([rest]).find_map(|words| words.split_once('=')) {
        return Err(unknown_key(before.split_whitespace().next_back().unwrap_or_default()));
    }
    Ok((rest, Values(values)))
}

fn unquoted(value: &str) -> &str {
    let between = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    between('"').or_else(|| between('\'')).unwrap_or(value)
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
    (word, rest.trim())
}
