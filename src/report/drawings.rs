//! From figures to heat maps, charts and shaded text.

use super::{
    Column, Figures, Values, View,
    csv::text_field,
    figures::LabelledAxis,
    layout::Diagram,
    section::{Chart, Download, Heat, Section, Series, Stretch},
};
use crate::{Error, Result, error::ensure, limits, text::printable};

/// What the field writes after a layer and a dot.
const MEMBERS: [&str; 3] = ["head", "neuron", "feature"];

/// One value as a drawing shows it.
fn shown(column: &Column, index: usize) -> String {
    match &column.values {
        // A token's spaces can be seen only between quotes.
        Values::Text(texts) if column.name.ends_with("token") && !texts[index].is_empty() => {
            format!("\"{}\"", printable(&texts[index]))
        }
        Values::Numbers(numbers) => format!("{:.3}", numbers[index]),
        values => printable(&values.text_at(index)),
    }
}

impl LabelledAxis {
    /// A tick and its labels, such as `4 " Mary" IO`.
    fn tick(&self, index: usize) -> String {
        let parts = [&self.ticks].into_iter().chain(&self.labels);
        let parts = parts.map(|column| shown(column, index)).filter(|part| !part.is_empty());
        parts.collect::<Vec<_>>().join(" ")
    }

    /// The ticks, and then each kind of label.
    fn lines(&self) -> Vec<Vec<String>> {
        let line = |column| (0..self.len()).map(|index| shown(column, index)).collect();
        [&self.ticks].into_iter().chain(&self.labels).map(line).collect()
    }

    fn all_ticks(&self) -> Vec<String> {
        (0..self.len()).map(|index| self.tick(index)).collect()
    }
}

impl Figures {
    /// A cell's place on the first `axes` axes, as the field writes it: `9.6`, or `9.6 at 14`.
    pub(super) fn name_of(&self, cell: usize, axes: usize) -> String {
        let mut name = String::new();
        for (index, axis) in self.axes[..axes].iter().enumerate() {
            match &*axis.ticks.name {
                _ if index == 0 => {}
                member if MEMBERS.contains(&member) => name.push('.'),
                "position" => name += " at ",
                other => name += &format!(", {} ", printable(other)),
            }
            name += &axis.tick(self.index_in(Some(index), cell));
        }
        name
    }

    /// A cell's name where no heading says what its first number is: `9.6`, or `layer 9 at 14`.
    pub(super) fn full_name_of(&self, cell: usize) -> String {
        let name = self.name_of(cell, self.axes.len());
        let is_dotted = self.axes.get(1).is_some_and(|axis| MEMBERS.contains(&&*axis.ticks.name));
        match self.axes.first() {
            Some(axis) if !is_dotted && matches!(axis.ticks.values, Values::Integers(_)) => {
                format!("{} {name}", printable(&axis.ticks.name))
            }
            _ => name,
        }
    }

    /// The standard errors of a value, or none.
    pub(super) fn errors_of(&self, value: &str) -> Vec<f64> {
        let is_followed_by_error =
            self.values.windows(2).any(|pair| pair[0].name == value && pair[1].name == "error");
        let name = if is_followed_by_error { "error".into() } else { format!("{value}_error") };
        self.numbers(&name).unwrap_or_default()
    }

    /// Which cells were measured and not estimated, if the figures say so.
    pub(super) fn measured(&self) -> &[bool] {
        match self.get("measured") {
            Some(Values::Flags(flags)) => flags,
            _ => &[],
        }
    }

    fn only_axis(&self) -> Result<&LabelledAxis> {
        match &self.axes[..] {
            [axis] => Ok(axis),
            axes => Err(Error::Input(format!("this drawing needs one axis, not {}", axes.len()))),
        }
    }
}

impl Heat {
    pub(super) fn new(title: &str, figures: &Figures, value: &str) -> Result<Self> {
        ensure!(!figures.axes.is_empty(), "a heat map needs an axis");
        let (down, across) = figures.axes.split_at((figures.axes.len() - 1).max(1));
        let columns = across.first().map_or_else(|| vec![String::new()], LabelledAxis::all_ticks);
        let first_cells = (0..figures.cells()).step_by(columns.len().max(1));
        let names = |axes: &[LabelledAxis]| {
            axes.iter().map(|axis| printable(&axis.ticks.name)).collect::<Vec<_>>().join(".")
        };
        Ok(Self {
            title: printable(title),
            name: printable(value),
            down: names(down),
            across: names(across),
            rows: first_cells.map(|cell| figures.name_of(cell, down.len())).collect(),
            headings: across.first().map_or_else(|| vec![columns.clone()], LabelledAxis::lines),
            columns,
            values: figures.numbers(value)?,
            errors: figures.errors_of(value),
            labels: Vec::new(),
            measured: figures.measured().into(),
            csv: Download::of(figures),
        })
    }
}

impl View {
    /// Draws one value as a map, red below zero and blue above. The last axis runs across, and the
    /// others down. In this and the charts, its standard error is the value named `VALUE_error`, or
    /// one named `error` that comes right after it. If there are flags named `measured`, the cells
    /// without one are shown as estimates.
    ///
    /// # Errors
    /// If the figures have no axis, or no numbers of that name.
    pub fn heat_map(
        &mut self,
        title: impl AsRef<str>,
        figures: &Figures,
        value: &str,
    ) -> Result<()> {
        self.sections.push(Section::Heat(Heat::new(title.as_ref(), figures, value)?));
        Ok(())
    }

    /// A [`heat_map`](Self::heat_map) in which each cell shows another of its values, such as a token.
    ///
    /// # Errors
    /// As for that, and if the figures have no value named `label`.
    pub fn labelled_map(
        &mut self,
        title: impl AsRef<str>,
        figures: &Figures,
        value: &str,
        label: &str,
    ) -> Result<()> {
        let mut map = Heat::new(title.as_ref(), figures, value)?;
        let labels =
            figures.columns().find(|(column, axis)| axis.is_none() && column.name == label);
        let (labels, _) = labels
            .ok_or_else(|| Error::Input(format!("these figures have no value named `{label}`")))?;
        map.labels = (0..figures.cells()).map(|cell| shown(labels, cell)).collect();
        self.sections.push(Section::Heat(map));
        Ok(())
    }

    /// Adds a line that names the five cells of largest magnitude, unless some cell is not finite.
    ///
    /// # Errors
    /// If the figures have no numbers of that name.
    pub fn largest(&mut self, figures: &Figures, value: &str) -> Result<()> {
        let values = figures.numbers(value)?;
        if values.is_empty() || values.iter().any(|value| !value.is_finite()) {
            return Ok(());
        }
        let decimals = super::decimals(&values).max(3);
        let describe =
            |cell| format!("{} ({:+.decimals$})", figures.full_name_of(cell), values[cell]);
        let largest: Vec<_> = by_magnitude(&values).into_iter().take(5).map(describe).collect();
        let list = if largest.is_empty() { "every cell is 0".into() } else { largest.join(", ") };
        self.text(format!("Largest: {list}"));
        Ok(())
    }

    /// Draws each of some values as a line along the figures' one axis.
    ///
    /// # Errors
    /// If there is not exactly one axis, no value is named, or one is not among the figures' numbers.
    pub fn lines(
        &mut self,
        title: impl AsRef<str>,
        figures: &Figures,
        values: &[&str],
    ) -> Result<()> {
        self.chart(title.as_ref(), figures, values, false)
    }

    /// Draws one value as evenly spaced bars along the figures' one axis.
    ///
    /// # Errors
    /// As for [`lines`](Self::lines).
    pub fn bars(&mut self, title: impl AsRef<str>, figures: &Figures, value: &str) -> Result<()> {
        self.chart(title.as_ref(), figures, &[value], true)
    }

    pub(super) fn chart(
        &mut self,
        title: &str,
        figures: &Figures,
        values: &[&str],
        bars: bool,
    ) -> Result<()> {
        let axis = figures.only_axis()?;
        ensure!(!values.is_empty(), "a chart needs a value to draw");
        let series = |&name: &&str| {
            let values = figures.numbers(name)?;
            Ok(Series { name: printable(name), values, errors: figures.errors_of(name) })
        };
        let evenly = || (0..axis.len()).map(|index| index as f64).collect();
        self.sections.push(Section::Chart(Chart {
            title: printable(title),
            axis: printable(&axis.ticks.name),
            ticks: axis.all_ticks(),
            places: axis.ticks.values.to_numbers().filter(|_| !bars).unwrap_or_else(evenly),
            series: values.iter().map(series).collect::<Result<_>>()?,
            bars,
            csv: Download::of(figures),
        }));
        Ok(())
    }

    /// Writes out the labels named `token` of the figures' one axis as running text, each shaded by
    /// a value. The terminal marks only the largest.
    ///
    /// # Errors
    /// If there is not exactly one axis, it has no such labels, or there are no such numbers.
    pub fn shaded_text(
        &mut self,
        title: impl AsRef<str>,
        figures: &Figures,
        value: &str,
    ) -> Result<()> {
        let axis = figures.only_axis()?;
        let tokens = axis.labels.iter().find(|labels| labels.name == "token");
        let tokens =
            tokens.ok_or_else(|| Error::Input("the axis has no labels named `token`".into()))?;
        let tokens =
            (0..axis.len()).map(|index| printable(&tokens.values.text_at(index))).collect();
        let values = figures.numbers(value)?;
        let peak = by_magnitude(&values).first().copied().unwrap_or(0);
        let stretch = (!values.is_empty()).then_some(Stretch { tokens, values, peak });
        self.sections.push(Section::Contexts {
            title: printable(title.as_ref()),
            name: printable(value),
            contexts: stretch.into_iter().collect(),
            csv: Download::of(figures),
        });
        Ok(())
    }

    /// Writes out some stretches of text, each from figures with the value `token`. Each token is shaded
    /// by another value, and the terminal marks only the one at the stretch's peak.
    ///
    /// # Errors
    /// If some figures lack either value, or have no cell at their peak.
    pub fn contexts(
        &mut self,
        title: impl AsRef<str>,
        stretches: Vec<(Figures, usize)>,
        value: &str,
    ) -> Result<()> {
        let stretch = |&(ref figures, peak): &(Figures, usize)| match figures.get("token") {
            Some(Values::Text(tokens)) if peak < tokens.len() => {
                let tokens = tokens.iter().map(|token| printable(token)).collect();
                Ok(Stretch { tokens, values: figures.numbers(value)?, peak })
            }
            _ => Err(Error::Input("a stretch of text needs a `token` at its peak".into())),
        };
        self.sections.push(Section::Contexts {
            title: printable(title.as_ref()),
            name: printable(value),
            contexts: stretches.iter().map(stretch).collect::<Result<_>>()?,
            csv: Download(stretches.into_iter().map(|(figures, _)| figures).collect()),
        });
        Ok(())
    }

    /// Draws some of a model's parts by layer, on the page only. Each is a head such as `9.6` or an
    /// edge such as `a8.h6->a9.h9<q>`, with the number that colours it. The page offers `figures` as CSV.
    pub fn diagram(&mut self, parts: Vec<(String, f64)>, figures: Vec<Figures>) {
        let parts = parts.into_iter().map(|(name, change)| (printable(&name), change)).collect();
        self.sections.push(Section::Graph { diagram: Diagram(parts), csv: Download(figures) });
    }

    /// The most weights that [`attention`](Self::attention) takes, which make a page of about 60 MB.
    pub const ATTENTION_WEIGHTS: usize = 25_000_000;

    /// Draws some heads' attention patterns, on the page only: all of them small, and one that the
    /// reader picks with the tokens on both axes. Each head is a layer and an index in it.
    /// `weight(head, query, key)` is asked for each key up to the query, with `head` an index into `heads`.
    ///
    /// # Errors
    /// If that makes more than [`ATTENTION_WEIGHTS`](Self::ATTENTION_WEIGHTS).
    pub fn attention(
        &mut self,
        tokens: &[String],
        heads: &[(usize, usize)],
        weight: impl Fn(usize, usize, usize) -> f32,
    ) -> Result<()> {
        let count = heads.len().saturating_mul(tokens.len() * (tokens.len() + 1) / 2);
        limits::check("the number of attention weights in a page", count, Self::ATTENTION_WEIGHTS)?;
        if count == 0 {
            return Ok(());
        }
        let row = |head, query| {
            (0..=query).map(|key| (weight(head, query, key) * 1000.0).round() as u16).collect()
        };
        let pattern = |head| (0..tokens.len()).map(|query| row(head, query)).collect();
        self.sections.push(Section::Attention {
            tokens: tokens.iter().map(|token| printable(token)).collect(),
            csv_tokens: tokens.iter().map(|token| text_field(token)).collect(),
            heads: heads.into(),
            weights: (0..heads.len()).map(pattern).collect(),
        });
        Ok(())
    }
}

/// The indices of the finite values that are not zero, the largest in magnitude first.
pub(super) fn by_magnitude(values: &[f64]) -> Vec<usize> {
    let counts = |&index: &usize| values[index] != 0.0 && values[index].is_finite();
    let mut order: Vec<usize> = (0..values.len()).filter(counts).collect();
    order.sort_by(|&a, &b| values[b].abs().total_cmp(&values[a].abs()));
    order
}
