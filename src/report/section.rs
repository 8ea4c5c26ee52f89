//! The parts of a view, which the terminal and the page each draw in their own way.
//!
//! All text in a section has been through [`printable`](crate::text::printable), except its `csv`.

use serde::Serialize;

use super::{Figures, layout::Diagram};

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(super) enum Section {
    Text {
        text: String,
    },
    /// Text that the terminal has been given already, piece by piece.
    Streamed {
        text: String,
    },
    Table {
        title: String,
        columns: Vec<String>,
        rows: Vec<Vec<String>>,
        /// For each column, whether it holds numbers.
        numeric: Vec<bool>,
        csv: Option<Download>,
    },
    Heat(Heat),
    Chart(Chart),
    /// Tokens, shaded by a value at each.
    Contexts {
        title: String,
        /// What the values are.
        name: String,
        contexts: Vec<Stretch>,
        csv: Download,
    },
    /// For the page only. By head, then query, then key up to the query: thousandths of attention.
    Attention {
        tokens: Vec<String>,
        /// The tokens as fields, for the page to write one head's CSV.
        csv_tokens: Vec<String>,
        heads: Vec<(usize, usize)>,
        weights: Vec<Vec<Vec<u16>>>,
    },
    /// For the page only: a circuit.
    Graph {
        diagram: Diagram,
        csv: Download,
    },
}

/// The numbers behind a drawing. They become CSV only if a page is written.
#[derive(Clone, Debug)]
pub(super) struct Download(pub Vec<Figures>);

impl Download {
    pub fn of(figures: &Figures) -> Self {
        Self(vec![figures.clone()])
    }
}

impl Serialize for Download {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        csv_for_page(&self.0).serialize(serializer)
    }
}

/// Some figures as CSV, unless they have so many rows that the page would be slow to open.
pub(super) fn csv_for_page(tables: &[Figures]) -> Option<String> {
    const MOST_ROWS: usize = 100_000;
    let rows = tables.iter().map(Figures::cells).fold(0, usize::saturating_add);
    (!tables.is_empty() && rows <= MOST_ROWS).then(|| super::csv::write(tables))
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Heat {
    pub title: String,
    /// What the values are.
    pub name: String,
    /// What the rows are.
    pub down: String,
    /// What the columns are. It is empty for a map of one column.
    pub across: String,
    pub rows: Vec<String>,
    pub columns: Vec<String>,
    /// For the terminal, the same in several lines: the ticks, and then each kind of label.
    #[serde(skip)]
    pub headings: Vec<Vec<String>>,
    /// Row by row.
    pub values: Vec<f64>,
    /// If there are any, each value's standard error.
    pub errors: Vec<f64>,
    /// If there are any, what each cell says in place of its value.
    pub labels: Vec<String>,
    /// If there are any, which values were measured and not estimated.
    pub measured: Vec<bool>,
    pub csv: Download,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Chart {
    pub title: String,
    /// What lies along the bottom.
    pub axis: String,
    /// The name of each point, and where it lies.
    pub ticks: Vec<String>,
    pub places: Vec<f64>,
    pub series: Vec<Series>,
    /// Evenly spaced bars for the first series, in place of lines for all.
    pub bars: bool,
    pub csv: Download,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Series {
    pub name: String,
    pub values: Vec<f64>,
    /// If there are any, each value's standard error.
    pub errors: Vec<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Stretch {
    pub tokens: Vec<String>,
    pub values: Vec<f64>,
    pub peak: usize,
}

/// For each of a table's columns, whether any of its cells starts with a number.
pub(super) fn numeric_columns(columns: usize, rows: &[Vec<String>]) -> Vec<bool> {
    let starts_with_number = |cell: &str| {
        // An estimate is marked by a tilde.
        let word = cell.trim_start_matches('~').split(' ').next();
        word.is_some_and(|word| word.parse::<f64>().is_ok())
    };
    (0..columns).map(|column| rows.iter().any(|row| starts_with_number(&row[column]))).collect()
}
