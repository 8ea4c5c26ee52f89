//! The warnings of one piece of work, which travel with whatever it stores.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A list of warnings that its clones share. What is made with a model that
/// [has one](crate::Model::with_warnings), such as a direction or a circuit, is saved with all that
/// the list holds by then, and logs them again when it is opened.
///
/// ```
/// let warnings = residuum::control::Warnings::default();
/// warnings.clone().add("line 3 has no foil");
/// assert_eq!(warnings.to_vec(), ["line 3 has no foil"]);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Warnings(Arc<Mutex<Vec<String>>>);

impl Warnings {
    /// Adds one, unless it is there already. Returns whether it was new.
    pub fn add(&self, warning: &str) -> bool {
        let mut list = self.list();
        let is_new = list.iter().all(|old| old != warning);
        list.extend(is_new.then(|| warning.to_owned()));
        is_new
    }

    /// Those so far, in order.
    pub fn to_vec(&self) -> Vec<String> {
        self.list().clone()
    }

    /// Whether there are none so far.
    pub fn is_empty(&self) -> bool {
        self.list().is_empty()
    }

    /// Logs each, as a warning about the file that they were read from.
    pub fn log_for(&self, path: &Path) {
        for warning in self.to_vec() {
            log::warn!("{} was made with a warning: {warning}", path.display());
        }
    }

    /// Puts them under a key of a JSON object, if there are any.
    pub fn store(&self, object: &mut serde_json::Value, key: &str) {
        if !self.is_empty() {
            object[key] = self.to_vec().into();
        }
    }

    /// What [`store`](Self::store) put in a file, logged as by [`log_for`](Self::log_for).
    pub fn restore(stored: &serde_json::Value, path: &Path) -> Self {
        let warnings = Self::deserialize(stored).unwrap_or_default();
        warnings.log_for(path);
        warnings
    }

    fn list(&self) -> MutexGuard<'_, Vec<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PartialEq for Warnings {
    fn eq(&self, other: &Self) -> bool {
        self.to_vec() == other.to_vec()
    }
}

impl Serialize for Warnings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_vec().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Warnings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Arc::new(Mutex::new(Vec::deserialize(deserializer)?))))
    }
}
