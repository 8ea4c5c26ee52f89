//! Figures on named axes.

use serde_json::Value;

use super::Values;
use crate::{Axis, Error, Figure, Result, error::ensure};

/// A name and its values: an axis's ticks, their labels, or one figure for each cell.
///
/// ```
/// use residuum::report::{Figures, Values};
///
/// let columns = Figures::new().axis("layer", 0..2).axis("head", 0..2).to_columns();
/// assert_eq!(columns[1].name, "head");
/// assert_eq!(columns[1].values, Values::Integers(vec![0, 1, 0, 1]));
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Column {
    /// Its heading.
    pub name: String,
    /// Its contents.
    pub values: Values,
}

impl Column {
    fn new<T>(name: &str, values: impl IntoIterator<Item = T>) -> Self
    where
        Values: FromIterator<T>,
    {
        Self { name: name.into(), values: values.into_iter().collect() }
    }
}

/// An axis's ticks, and what else is known of each, such as the token at a position.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct LabelledAxis {
    pub ticks: Column,
    pub labels: Vec<Column>,
}

impl LabelledAxis {
    pub fn len(&self) -> usize {
        self.ticks.values.len()
    }

    fn columns(&self) -> impl Iterator<Item = &Column> {
        [&self.ticks].into_iter().chain(&self.labels)
    }
}

/// A grid with named axes, and one or more named values in each cell.
///
/// Give the axes first. Cells are in row-major order: the last axis varies fastest. A list is a
/// grid with one axis, and with no axis there is one cell.
///
/// ```
/// use residuum::report::Figures;
///
/// let figures = Figures::new()
///     .axis("position", 0..2)
///     .label("token", ["1", " +"])?
///     .value("loss", [2.5, 0.125])?;
/// assert_eq!(figures.shape(), [2]);
/// // The apostrophes keep a spreadsheet from reading these tokens as a number and a formula.
/// assert_eq!(figures.to_csv(), "position,token,loss\n0,\"'1\",2.5\n1,\"' +\",0.125\n");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Figures {
    pub(super) axes: Vec<LabelledAxis>,
    pub(super) values: Vec<Column>,
}

impl Figures {
    /// One cell, with no values yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// A cell for each head, on the axes `layer` and `head`.
    pub fn by_head(layers: usize, heads: usize) -> Self {
        Self::new().axis("layer", 0..layers).axis("head", 0..heads)
    }

    /// Adds an axis, inside those so far. Any values so far are repeated along it.
    #[must_use]
    pub fn axis<T>(mut self, name: &str, ticks: impl IntoIterator<Item = T>) -> Self
    where
        Values: FromIterator<T>,
    {
        let axis = LabelledAxis { ticks: Column::new(name, ticks), labels: Vec::new() };
        for Column { values, .. } in &mut self.values {
            let repeated = (0..values.len()).flat_map(|cell| std::iter::repeat_n(cell, axis.len()));
            *values = values.gather(repeated);
        }
        self.axes.push(axis);
        self
    }

    /// Adds an axis of a sweep. Its ticks are integers if they all read as such, and otherwise text.
    #[must_use]
    pub fn along(self, axis: &Axis) -> Self {
        let integers: Option<Vec<i64>> = axis.ticks.iter().map(|tick| tick.parse().ok()).collect();
        match integers {
            Some(integers) => self.axis(&axis.name, integers),
            None => self.axis(&axis.name, &axis.ticks),
        }
    }

    /// Labels each tick of the latest axis. Drawings show labels whose name ends in `token` in quotes.
    ///
    /// # Errors
    /// If there is no axis, or not one label for each tick.
    pub fn label<T>(mut self, name: &str, labels: impl IntoIterator<Item = T>) -> Result<Self>
    where
        Values: FromIterator<T>,
    {
        let labels = Column::new(name, labels);
        let axis = self.axes.last_mut();
        let axis = axis.ok_or_else(|| Error::Input(format!("`{name}` has no axis to label")))?;
        let count = labels.values.len();
        ensure!(count == axis.len(), "`{name}` has {count} labels for {} ticks", axis.len());
        axis.labels.push(labels);
        Ok(self)
    }

    /// Adds a value to each cell.
    ///
    /// # Errors
    /// If there is not one for each cell.
    pub fn value<T>(mut self, name: &str, values: impl IntoIterator<Item = T>) -> Result<Self>
    where
        Values: FromIterator<T>,
    {
        let column = Column::new(name, values);
        let count = column.values.len();
        ensure!(
            count == self.cells(),
            "`{name}` has {count} values, which do not fill a grid of shape {:?}",
            self.shape()
        );
        self.values.push(column);
        Ok(self)
    }

    /// Adds each cell's mean under one name, and its standard error under the other.
    ///
    /// # Errors
    /// As for [`value`](Self::value).
    pub fn means<'a>(
        self,
        [name, error_name]: [&str; 2],
        cells: impl Iterator<Item = &'a Figure> + Clone,
    ) -> Result<Self> {
        self.value(name, cells.clone().map(|cell| cell.mean))?
            .value(error_name, cells.map(|cell| cell.error))
    }

    /// The length of each axis.
    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(LabelledAxis::len).collect()
    }

    /// Each axis's name and ticks.
    pub fn axes(&self) -> impl Iterator<Item = &Column> {
        self.axes.iter().map(|axis| &axis.ticks)
    }

    /// The labels of every axis.
    pub fn labels(&self) -> impl Iterator<Item = &Column> {
        self.axes.iter().flat_map(|axis| &axis.labels)
    }

    /// The name of each value.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.values.iter().map(|column| &*column.name)
    }

    /// The values of that name, one for each cell.
    pub fn get(&self, name: &str) -> Option<&Values> {
        self.values.iter().find(|column| column.name == name).map(|column| &column.values)
    }

    /// The values of that name as JSON: lists nested by axis, with `null` for what is not finite.
    pub fn nested(&self, name: &str) -> Option<Value> {
        let Ok(Value::Array(cells)) = serde_json::to_value(self.get(name)?) else { return None };
        Some(nest(&self.shape(), &mut cells.into_iter()))
    }

    /// A table with one row for each cell, as a data frame wants it: each axis with its labels, and
    /// then the values.
    pub fn to_columns(&self) -> Vec<Column> {
        self.columns_of(0..self.cells())
    }

    fn columns_of(&self, cells: impl Iterator<Item = usize> + Clone) -> Vec<Column> {
        let spread = |(column, axis): (&Column, Option<usize>)| {
            let indices = cells.clone().map(|cell| self.index_in(axis, cell));
            Column { name: column.name.clone(), values: column.values.gather(indices) }
        };
        self.columns().map(spread).collect()
    }

    /// Some of the cells, as a list with all their columns.
    pub(super) fn listed(&self, cells: &[usize]) -> Self {
        let values = self.columns_of(cells.iter().copied());
        Self { values, ..Self::new().axis("row", 0..cells.len()) }
    }

    /// [`to_columns`](Self::to_columns) as CSV, in which text stays text when a spreadsheet opens it.
    ///
    /// Text is quoted. If a spreadsheet would take it for a formula, a number or a date, or if it
    /// starts with an apostrophe, an apostrophe is put before it.
    pub fn to_csv(&self) -> String {
        super::csv::write(std::slice::from_ref(self))
    }

    pub(super) fn cells(&self) -> usize {
        self.axes.iter().fold(1, |cells, axis| cells.saturating_mul(axis.len()))
    }

    /// Every column, with the axis that it lies along unless it has a value for each cell.
    pub(super) fn columns(&self) -> impl Iterator<Item = (&Column, Option<usize>)> {
        let of_axes = self.axes.iter().enumerate();
        let of_axes = of_axes
            .flat_map(|(index, axis)| axis.columns().map(move |column| (column, Some(index))));
        of_axes.chain(self.values.iter().map(|column| (column, None)))
    }

    /// Where a cell's value is in a column that lies along `axis`.
    pub(super) fn index_in(&self, axis: Option<usize>, cell: usize) -> usize {
        let Some(axis) = axis else { return cell };
        let stride: usize = self.axes[axis + 1..].iter().map(LabelledAxis::len).product();
        cell / stride % self.axes[axis].len()
    }

    /// The values of that name, to be drawn.
    pub(super) fn numbers(&self, name: &str) -> Result<Vec<f64>> {
        let numbers = self.get(name).and_then(Values::to_numbers);
        numbers.ok_or_else(|| Error::Input(format!("these figures have no numbers named `{name}`")))
    }
}

fn nest(shape: &[usize], cells: &mut impl Iterator<Item = Value>) -> Value {
    match shape {
        [] => cells.next().unwrap_or_default(),
        [len, inner @ ..] => (0..*len).map(|_| nest(inner, cells)).collect(),
    }
}
