//! Files of settings that other programs wrote, under one rule: each key is honoured, known not to
//! matter, or refused by name.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use serde_json::{Map, Value};

use crate::{Error, Result, limits, read};

/// A file's settings, and which of its keys nothing has accounted for yet.
///
/// A reader honours a key by looking it up, and names those that cannot matter to
/// [`ignore`](Self::ignore). Then [`finish`](Self::finish) refuses any other. Clones share that
/// account.
///
/// ```
/// use residuum::config::Config;
///
/// let settings = serde_json::json!({"k": 4, "wandb_id": "x7", "scale": 2});
/// let config = Config::new("cfg.json", settings)?;
/// assert_eq!(config.size(&["k"], None, 64)?, 4);
/// config.ignore("wandb_* seed");
/// assert!(config.finish("it is not known").unwrap_err().to_string().contains("`scale` is 2"));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) path: PathBuf,
    /// What goes before a key in a message: the names of the objects around these settings.
    prefix: String,
    /// A look-up here does not count as honouring a key.
    pub(crate) values: Map<String, Value>,
    unread: Arc<Mutex<BTreeSet<String>>>,
}

impl Config {
    /// Reads a JSON object, as Python writes it.
    ///
    /// # Errors
    /// If the file is unreadable, past [`CONFIG_BYTES`](limits::CONFIG_BYTES), or not an object.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = read::text(path, limits::CONFIG_BYTES)?;
        read::refuse_lfs_pointer(path, text.as_bytes())?;
        Self::parse(path, &text)
    }

    /// The text of such a file. Messages name `path` as its source.
    pub(crate) fn parse(path: &Path, text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let settings = serde_json::from_str(text)
            .or_else(|error| serde_json::from_str(&quote_non_finite(text)).map_err(|_| error))
            .map_err(|error| Error::file(path, format!("not a JSON object: {error}")))?;
        Self::new(path, settings)
    }

    /// Settings that were parsed elsewhere. Messages name `path` as their source.
    ///
    /// # Errors
    /// If they are not an object.
    pub fn new(path: impl AsRef<Path>, settings: Value) -> Result<Self> {
        let path = path.as_ref();
        let Value::Object(values) = settings else {
            return Err(Error::file(path, "not a JSON object of settings"));
        };
        let unread = Arc::new(Mutex::new(values.keys().cloned().collect()));
        Ok(Self { path: path.into(), prefix: String::new(), values, unread })
    }

    /// The object under a key, as settings with an account of their own. It is empty if absent.
    ///
    /// # Errors
    /// If the key holds anything else.
    pub fn inner(&self, name: &str) -> Result<Self> {
        let object =
            self.typed(&[name], Some(Map::new()), "an object", |value| value.as_object().cloned())?;
        let prefix = format!("{}{name}.", self.prefix);
        Ok(Self { prefix, ..Self::new(&self.path, object.into())? })
    }

    /// These settings with defaults for the keys that they leave out. A null is not left out: it
    /// turns a setting off.
    #[must_use]
    pub fn with_defaults(&self, defaults: &Value) -> Self {
        let mut config = self.clone();
        for (name, value) in defaults.as_object().into_iter().flatten() {
            config.values.entry(name).or_insert_with(|| value.clone());
        }
        config
    }

    /// The file that the settings are from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn unread(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.unread.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a key is there and not null. Asking does not count as honouring it.
    pub fn has(&self, name: &str) -> bool {
        self.values.get(name).is_some_and(|value| !value.is_null())
    }

    /// A setting, or null. `a.b` is `b` inside `a`.
    pub fn value(&self, name: &str) -> &Value {
        let mut keys = name.split('.');
        let outer = keys.next().unwrap_or(name);
        self.unread().remove(outer);
        keys.fold(self.values.get(outer).unwrap_or(&Value::Null), |value, key| &value[key])
    }

    /// The setting that any of these spellings gives, with its spelling. Null counts as absent.
    ///
    /// # Errors
    /// If two spellings disagree.
    pub fn get<'a>(&'a self, names: &[&'a str]) -> Result<Option<(&'a str, &'a Value)>> {
        let found = names.iter().map(|&name| (name, self.value(name)));
        let mut found = found.filter(|(_, value)| !value.is_null());
        let Some((name, value)) = found.next() else { return Ok(None) };
        match found.find(|(_, other)| !same(value, other)) {
            Some((other, differs)) => Err(self.invalid(format!(
                "`{name}` is {value} but `{other}` is {differs}; remove the wrong one"
            ))),
            None => Ok(Some((name, value))),
        }
    }

    fn typed<'a, T>(
        &'a self,
        names: &[&'a str],
        default: Option<T>,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<T> {
        let wrong = |name: &str, found: &dyn std::fmt::Display| {
            self.invalid(format!("`{}{name}` is {found}; expected {expected}", self.prefix))
        };
        match self.get(names)? {
            Some((name, value)) => convert(value).ok_or_else(|| wrong(name, value)),
            None => default.ok_or_else(|| wrong(&names.join("` or `"), &"missing")),
        }
    }

    /// A whole number from 0 to `limit`.
    ///
    /// # Errors
    /// As for [`get`](Self::get), and if the setting is of another kind, or is missing and has no
    /// default. The same holds for the other typed look-ups.
    pub fn count(&self, names: &[&str], default: Option<usize>, limit: usize) -> Result<usize> {
        let count =
            self.typed(names, default, "a whole number", |value| value.as_u64()?.try_into().ok())?;
        let name = names.first().unwrap_or(&"");
        limits::check(format_args!("{}: `{name}`", self.path.display()), count, limit)?;
        Ok(count)
    }

    /// A whole number from 1 to `limit`.
    pub fn size(&self, names: &[&str], default: Option<usize>, limit: usize) -> Result<usize> {
        let name = names.first().unwrap_or(&"");
        match self.count(names, default, limit)? {
            0 => Err(self.invalid(format!("`{name}` is 0; expected at least 1"))),
            size => Ok(size),
        }
    }

    /// A number above 0.
    pub fn positive(&self, names: &[&str], default: Option<f64>) -> Result<f64> {
        self.typed(names, default, "a positive number", |value| value.as_f64().filter(|&x| x > 0.0))
    }

    /// A number that is not below 0.
    pub fn non_negative(&self, names: &[&str], default: f64) -> Result<f64> {
        self.typed(names, Some(default), "a number, not negative", |value| {
            value.as_f64().filter(|&x| x >= 0.0)
        })
    }

    /// A list, if there is one, each of whose `entries` is accepted by `convert`.
    pub fn list<'a, T>(
        &'a self,
        name: &'a str,
        entries: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        let convert = |value: &'a Value| {
            value.as_array()?.iter().map(&convert).collect::<Option<_>>().map(Some)
        };
        self.typed(&[name], Some(None), &format!("a list of {entries}"), convert)
    }

    /// True or false.
    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.flag_if_any(name)?.unwrap_or(default))
    }

    /// True or false, if either is stated.
    pub fn flag_if_any(&self, name: &str) -> Result<Option<bool>> {
        self.typed(&[name], Some(None), "true or false", |value| value.as_bool().map(Some))
    }

    /// A string.
    pub fn text<'a>(&'a self, names: &[&'a str], default: Option<&'a str>) -> Result<&'a str> {
        self.typed(names, default, "a string", Value::as_str)
    }

    /// A string, if one is stated.
    pub fn text_if_any<'a>(&'a self, names: &[&'a str]) -> Result<Option<&'a str>> {
        self.typed(names, Some(None), "a string", |value| value.as_str().map(Some))
    }

    /// Honours settings that are implemented at one value each, which `neutral` gives by key.
    ///
    /// # Errors
    /// If one is present with another value.
    pub fn only(&self, neutral: &Value) -> Result<()> {
        for (name, neutral) in neutral.as_object().into_iter().flatten() {
            let value = self.value(name);
            if !value.is_null() && !same(value, neutral) {
                return Err(self.refuse(name, &format!("it must be absent or {neutral}")));
            }
        }
        Ok(())
    }

    /// The same, for those of the settings that no look-up has honoured.
    pub(crate) fn only_if_unread(&self, mut neutral: Value) -> Result<()> {
        if let Some(neutral) = neutral.as_object_mut() {
            neutral.retain(|name, _| self.unread().contains(name));
        }
        self.only(&neutral)
    }

    /// Accounts for keys that cannot matter, whatever they hold. White space parts their names, and
    /// one `*` in a name stands for any characters.
    pub fn ignore(&self, names: &str) {
        let matches = |key: &str, name: &str| match name.split_once('*') {
            Some((start, end)) => key.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => key == name,
        };
        self.unread().retain(|key| !names.split_whitespace().any(|name| matches(key, name)));
    }

    /// Ends the reading. A key that holds null sets nothing, and so passes.
    ///
    /// # Errors
    /// If any other key has been neither honoured nor ignored. The message ends in `advice`.
    pub fn finish(&self, advice: &str) -> Result<()> {
        match self.unread().iter().find(|name| self.has(name)) {
            Some(name) => Err(self.unsupported(name, self.values[name].clone(), advice)),
            None => Ok(()),
        }
    }

    /// The error for a file that contradicts itself or lacks something.
    pub fn invalid(&self, problem: String) -> Error {
        Error::file(&self.path, problem)
    }

    /// The error for a setting that is not implemented. `supported` says what would be.
    pub fn refuse(&self, name: &str, supported: &str) -> Error {
        self.unsupported(name, self.value(name).clone(), supported)
    }

    /// The same, for a `value` that is only a part of the setting, or follows from it.
    pub(crate) fn unsupported(
        &self,
        name: &str,
        value: impl Into<Value>,
        supported: &str,
    ) -> Error {
        let value: String = value.into().to_string().chars().take(200).collect();
        Error::unsupported(&self.path, &format!("{}{name}", self.prefix), value, supported)
    }
}

/// Equality under which 10000 is 10000.0.
fn same(a: &Value, b: &Value) -> bool {
    a == b || (a.is_number() && a.as_f64() == b.as_f64())
}

/// Python writes `NaN` and `Infinity` bare, which JSON forbids. As strings they do no harm under a
/// key that is ignored, and are refused under one that should hold a number.
fn quote_non_finite(mut text: &str) -> String {
    let mut quoted = String::with_capacity(text.len());
    let (mut in_string, mut is_escaped) = (false, false);
    while let Some(next) = text.chars().next() {
        let words = ["NaN", "Infinity", "-Infinity"];
        if let Some(word) = words.into_iter().find(|word| !in_string && text.starts_with(word)) {
            quoted.extend(["\"", word, "\""]);
            text = &text[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !is_escaped;
        is_escaped = next == '\\' && !is_escaped;
        quoted.push(next);
        text = &text[next.len_utf8()..];
    }
    quoted
}
