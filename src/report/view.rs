//! A result as its reader sees it.

use super::{
    Figures,
    section::{Download, Section, numeric_columns},
};
use crate::text::printable;

/// A result's figures, and the text, tables and drawings that show them.
///
/// Any text may be given: control characters are shown as escapes, and nothing becomes markup.
///
/// ```
/// use residuum::report::{Figures, View};
///
/// let figures = Figures::new().axis("layer", 0..3).value("accuracy", [0.5, 0.9, 0.8])?;
/// let mut view = View::default();
/// view.text("The middle layer knows most.");
/// view.lines("Accuracy by layer", &figures, &["accuracy"])?;
/// view.add_figures(figures);
/// assert_eq!(view.to_csv(), "layer,accuracy\n0,0.5\n1,0.9\n2,0.8\n");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct View {
    pub(super) about: Vec<(String, String)>,
    pub(super) warnings: Vec<String>,
    pub(super) sections: Vec<Section>,
    figures: Vec<Figures>,
}

/// Text whose line breaks are kept.
fn printable_lines(text: &str) -> String {
    text.split('\n').map(printable).collect::<Vec<_>>().join("\n")
}

fn table(
    title: &str,
    columns: impl IntoIterator<Item = impl AsRef<str>>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
    csv: Option<Download>,
) -> Section {
    let columns: Vec<_> = columns.into_iter().map(|name| printable(name.as_ref())).collect();
    let rows = rows.into_iter().map(|row| {
        let cells = row.into_iter().map(|cell| printable(&cell));
        cells.chain(std::iter::repeat(String::new())).take(columns.len()).collect()
    });
    let rows: Vec<_> = rows.collect();
    let numeric = numeric_columns(columns.len(), &rows);
    Section::Table { title: printable(title), columns, rows, numeric, csv }
}

impl View {
    /// States at the top of the page where the result came from, such as its `model` or `prompt`.
    /// A later statement replaces one of the same name.
    pub fn about(&mut self, name: &str, text: impl AsRef<str>) {
        let (name, text) = (printable(name), printable_lines(text.as_ref()));
        match self.about.iter_mut().find(|(known, _)| *known == name) {
            Some((_, known)) => *known = text,
            None => self.about.push((name, text)),
        }
    }

    /// What has been [stated](Self::about) under a name.
    pub fn stated(&self, name: &str) -> Option<&str> {
        self.about.iter().find(|(known, _)| known == name).map(|(_, text)| &**text)
    }

    /// The [warnings](Self::warnings) so far.
    pub fn warned(&self) -> &[String] {
        &self.warnings
    }

    /// Adds warnings that the page shows at its top, each once. The terminal's form leaves them out,
    /// since there they belong on standard error.
    pub fn warnings(&mut self, warnings: &[String]) {
        for warning in warnings.iter().map(|warning| printable_lines(warning)) {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }

    /// Adds a paragraph.
    pub fn text(&mut self, text: impl AsRef<str>) {
        self.sections.push(Section::Text { text: printable_lines(text.as_ref()) });
    }

    /// Adds a paragraph that a terminal has been given already, piece by piece.
    pub fn streamed(&mut self, text: impl AsRef<str>) {
        self.sections.push(Section::Streamed { text: printable_lines(text.as_ref()) });
    }

    /// Adds a table of text. The title may be empty. Each row is cut or padded to the columns.
    pub fn table(
        &mut self,
        title: impl AsRef<str>,
        columns: impl IntoIterator<Item = impl AsRef<str>>,
        rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
    ) {
        self.sections.push(table(title.as_ref(), columns, rows, None));
    }

    /// A [`table`](Self::table) that shows some figures, which the page offers beside it as CSV.
    pub fn table_of(
        &mut self,
        figures: &Figures,
        title: impl AsRef<str>,
        columns: impl IntoIterator<Item = impl AsRef<str>>,
        rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
    ) {
        self.sections.push(table(title.as_ref(), columns, rows, Some(Download::of(figures))));
    }

    /// Makes these figures part of the result's CSV. It draws nothing. Give the main ones first.
    pub fn add_figures(&mut self, figures: Figures) {
        self.figures.push(figures);
    }

    /// Adds everything in another view.
    pub fn append(&mut self, other: Self) {
        other.about.iter().for_each(|(name, text)| self.about(name, text));
        self.warnings(&other.warnings);
        self.sections.extend(other.sections);
        self.figures.extend(other.figures);
    }

    /// What [`add_figures`](Self::add_figures) was given.
    pub fn figures(&self) -> &[Figures] {
        &self.figures
    }

    /// All the [`figures`](Self::figures) as one table, written as by [`Figures::to_csv`]. A row
    /// leaves empty the columns that only other figures have.
    pub fn to_csv(&self) -> String {
        super::csv::write(&self.figures)
    }
}
