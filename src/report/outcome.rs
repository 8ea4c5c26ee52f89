//! A method's result, from which every form of it is made.

use std::{
    any::Any,
    collections::BTreeMap,
    io::{self, Write},
    path::Path,
    sync::Arc,
};

use serde::Serialize;
use serde_json::{Map, Value, value::RawValue};

use super::{Column, Field, Figures, Values, View, tokens::texts_if_any};
use crate::{Error, Result, files, text::Tokenizer};

type Saver = Box<dyn Fn(&Path) -> Result<()> + Send + Sync>;
type Page = Box<dyn Fn(&View, &mut dyn Write) -> io::Result<()> + Send + Sync>;

/// What a method found: its fields, which are the keys of its JSON and the attributes in Python, and
/// its view, which gives the terminal's text, the page, the CSV and data frames.
///
/// ```
/// use residuum::report::{Figures, Outcome};
///
/// let figures = Figures::new().axis("layer", 0..2).value("norm", [1.5, 4.0])?;
/// let mut outcome = Outcome::default();
/// outcome.view.lines("The stream's length", &figures, &["norm"])?;
/// outcome.add_figures(figures);
///
/// assert_eq!(outcome.to_json()["norm"], serde_json::json!([1.5, 4.0]));
/// assert_eq!(outcome.view.to_csv(), "layer,norm\n0,1.5\n1,4.0\n");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Default)]
pub struct Outcome {
    /// How it is shown. Its first figures are the main ones.
    pub view: View,
    /// The status that the shell exits with. It is 0 unless the result is a verdict.
    pub status: u8,
    /// What went wrong after the work was done, such as a file that could not be written. The result
    /// is worth having all the same.
    pub failures: Vec<Error>,
    /// What every result says of its run. These come first in JSON.
    heading: Vec<(&'static str, Field)>,
    fields: BTreeMap<String, Field>,
    extras: BTreeMap<&'static str, Box<dyn Fn() -> Field + Send + Sync>>,
    resolved: Map<String, Value>,
    savers: Vec<(&'static str, Saver)>,
    product: Option<Arc<dyn Any + Send + Sync>>,
    own_page: Option<Page>,
    title: String,
}

/// What a method puts into an outcome.
impl Outcome {
    /// Sets one field.
    pub fn set(&mut self, name: &str, value: impl Serialize) {
        self.set_field(name, Field::json(value));
    }

    /// Sets one field that may be large.
    pub fn set_field(&mut self, name: &str, field: Field) {
        self.fields.insert(name.into(), field);
    }

    /// Sets a field for each key of something that serializes as an object.
    pub fn set_all(&mut self, object: impl Serialize) {
        // A `Value` between would widen each `f32`, and print every digit of that.
        let text = serde_json::to_string(&object).unwrap_or_default();
        let fields: BTreeMap<String, Box<RawValue>> =
            serde_json::from_str(&text).unwrap_or_default();
        self.fields.extend(fields.into_iter().map(|(name, json)| (name, Field::Json(json))));
    }

    /// Sets the fields `tokens` and `str_tokens`.
    pub fn set_tokens(&mut self, tokens: &[u32], tokenizer: Option<&Tokenizer>) {
        self.set("tokens", tokens);
        self.set("str_tokens", texts_if_any(tokenizer, tokens));
    }

    /// Sets a field for each of these values that some figures have.
    pub fn set_values(&mut self, figures: &Figures, names: &[&str]) {
        let field = |&name: &&str| Some((name.to_owned(), Field::of(figures, name)?));
        self.fields.extend(names.iter().filter_map(field));
    }

    /// Makes each value of some figures a field, and adds them to the view's. For most methods this
    /// is all that JSON, CSV and a data frame need.
    pub fn add_figures(&mut self, figures: Figures) {
        self.set_values(&figures, &figures.names().collect::<Vec<_>>());
        self.view.add_figures(figures);
    }

    /// Offers programs an array that would swell the JSON. It is made only if it is asked for.
    pub fn offer(&mut self, name: &'static str, make: impl Fn() -> Field + Send + Sync + 'static) {
        self.extras.insert(name, Box::new(make));
    }

    /// States the value that a parameter came to, where its default depends on the model or the input.
    pub fn resolve(&mut self, parameter: &str, value: impl Serialize) {
        self.resolved.insert(parameter.into(), serde_json::to_value(value).unwrap_or_default());
    }

    /// Says how the file of an output parameter is written. That is done if the request names one, and
    /// a program can [`save`](Self::save) it later.
    pub fn saves(
        &mut self,
        parameter: &'static str,
        save: impl Fn(&Path) -> Result<()> + Send + Sync + 'static,
    ) {
        self.savers.push((parameter, Box::new(save)));
    }

    /// Keeps what the method made, such as a circuit, for a program to go on with.
    pub fn keep<T: Send + Sync + 'static>(&mut self, product: Arc<T>) {
        self.product = Some(product);
    }

    /// Gives the result a page of its own. That is handed the view for its statements and warnings.
    pub fn draws(
        &mut self,
        page: impl Fn(&View, &mut dyn Write) -> io::Result<()> + Send + Sync + 'static,
    ) {
        self.own_page = Some(Box::new(page));
    }

    /// Takes the end of a step that the result can do without, and keeps any error as one of the
    /// [`failures`](Self::failures).
    pub fn attempt<T>(&mut self, step: Result<T>) -> Option<T> {
        step.map_err(|error| self.failures.push(error)).ok()
    }
}

/// What completes it once the method has returned.
impl Outcome {
    pub(crate) fn take_resolved(&mut self) -> Map<String, Value> {
        std::mem::take(&mut self.resolved)
    }

    /// Writes each file that `path_of` has a path for.
    pub(crate) fn save_asked<'a>(&mut self, path_of: impl Fn(&str) -> Option<&'a Path>) {
        let failure = |(parameter, save): &(&str, Saver)| save(path_of(parameter)?).err();
        self.failures.extend(self.savers.iter().filter_map(failure));
    }

    /// Puts some fields first, and after them what the main figures' axes are.
    pub(crate) fn head(&mut self, title: String, mut heading: Vec<(&'static str, Field)>) {
        let main = self.view.figures().first();
        let axes = || main.into_iter().flat_map(Figures::axes);
        let columns = axes().chain(main.into_iter().flat_map(Figures::labels));
        let ticks: BTreeMap<&str, &Values> =
            columns.map(|Column { name, values }| (&**name, values)).collect();
        heading.push(("axes", Field::json(axes().map(|axis| &axis.name).collect::<Vec<_>>())));
        heading.push(("ticks", Field::json(ticks)));
        (self.title, self.heading) = (title, heading);
    }
}

/// What is taken out of it.
impl Outcome {
    /// The keys of its JSON, with their values. A method's own hides one of the heading's.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Field)> {
        let heading = self.heading.iter().filter(|(name, _)| !self.fields.contains_key(*name));
        let heading = heading.map(|(name, field)| (*name, field));
        heading.chain(self.fields.iter().map(|(name, field)| (&**name, field)))
    }

    /// The name of everything that [`read`](Self::read) finds. A name may come twice.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let of_figures = self.view.figures().first().into_iter().flat_map(Figures::names);
        self.extras.keys().copied().chain(self.fields().map(|(name, _)| name)).chain(of_figures)
    }

    /// Hands `take` what has a name: an array that was [offered](Self::offer), or else a field, or
    /// else a value of the main figures.
    pub fn read<T>(&self, name: &str, take: impl FnOnce(&Field) -> T) -> Option<T> {
        if let Some(make) = self.extras.get(name) {
            return Some(take(&make()));
        }
        match self.fields().find(|(own, _)| *own == name) {
            Some((_, field)) => Some(take(field)),
            None => Field::of(self.view.figures().first()?, name).map(|field| take(&field)),
        }
    }

    /// What the method [kept](Self::keep), if anything. Downcast it to the type that the method names.
    pub fn product(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        self.product.clone()
    }

    /// Writes it as one JSON object.
    ///
    /// # Errors
    /// If `out` fails.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(b"{")?;
        for (index, (name, field)) in self.fields().enumerate() {
            write!(out, "{}{}:", if index == 0 { "" } else { "," }, Value::from(name))?;
            field.write(out)?;
        }
        out.write_all(b"}")
    }

    /// That object.
    pub fn to_json(&self) -> Value {
        let mut text = Vec::new();
        let parse = |text: &[u8]| serde_json::from_slice(text).ok();
        self.write_json(&mut text).ok().and_then(|()| parse(&text)).unwrap_or_default()
    }

    /// Writes it as a self-contained page.
    ///
    /// # Errors
    /// If `out` fails.
    pub fn write_html(&self, out: &mut dyn Write) -> io::Result<()> {
        match &self.own_page {
            Some(page) => page(&self.view, out),
            None => out.write_all(self.view.to_html(&self.title).as_bytes()),
        }
    }

    /// Writes that page to a file.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save_html(&self, path: &Path) -> Result<()> {
        files::write_with(path, |out| self.write_html(out).map_err(Error::io(path)))
    }

    /// Writes that page's [pictures](super::pictures) to a file.
    ///
    /// # Errors
    /// If it has none, or the file cannot be written.
    #[cfg(feature = "svg")]
    pub fn save_svg(&self, path: &Path) -> Result<()> {
        let svg = super::pictures(&self.view.to_html(&self.title));
        files::write(path, svg.map_err(|error| Error::file(path, error))?.as_bytes())
    }

    /// Writes all its figures to a file, as [`View::to_csv`] gives them.
    ///
    /// # Errors
    /// If it has none, or the file cannot be written.
    pub fn save_csv(&self, path: &Path) -> Result<()> {
        if self.view.figures().is_empty() {
            return Err(Error::file(path, "this result has no figures for --csv"));
        }
        files::write(path, self.view.to_csv().as_bytes())
    }

    /// Writes the file that an output parameter of its method, such as `out`, would have.
    ///
    /// # Errors
    /// If the method has no such file, or it cannot be written.
    pub fn save(&self, parameter: &str, path: &Path) -> Result<()> {
        let saver = self.savers.iter().find(|(own, _)| *own == parameter);
        let missing = || Error::Input(format!("this result has no file for `{parameter}`"));
        saver.ok_or_else(missing)?.1(path)
    }
}

impl std::fmt::Debug for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_set().entries(self.fields().map(|(name, _)| name)).finish()
    }
}
