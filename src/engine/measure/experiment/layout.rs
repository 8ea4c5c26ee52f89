//! What a sweep's cells are, and the axes that they lie on.

use std::{collections::BTreeMap, fmt, ops::Range, str::FromStr};

use crate::{
    At, Error, Example, Indices, Model, Place, Result, SiteKind, Target, error::ensure, limits,
};

/// One axis of a table of figures.
///
/// ```
/// let layers = residuum::experiments::Axis::numbered("layer", 3..5);
/// assert_eq!(layers.ticks, ["3", "4"]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Axis {
    /// What varies along it, such as `layer`, `head`, `neuron` or `position`.
    pub name: String,
    /// What each place on it stands for: a number, or a [`Place`] as it is typed.
    pub ticks: Vec<String>,
}

impl Axis {
    /// An axis with these ticks.
    pub fn new(name: &str, ticks: Vec<String>) -> Self {
        Self { name: name.into(), ticks }
    }

    /// An axis whose ticks are numbers.
    pub fn numbered(name: &str, numbers: impl IntoIterator<Item = usize>) -> Self {
        Self::new(name, numbers.into_iter().map(|number| number.to_string()).collect())
    }
}

/// The positions of a result: some that are taken together, or one column for each of several.
///
/// It parses as an [`At`] does, or from `each`, or from a list such as `each:subject.last,-1`.
///
/// ```
/// use residuum::{Example, experiments::Columns};
///
/// let task = [Example::new([5, 17]), Example::new([5, 17, 42])];
/// assert!("each".parse::<Columns>()?.places(&task).is_err());
/// assert_eq!("each:0,-1".parse::<Columns>()?.places(&task)?.len(), 2);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Columns {
    /// These positions together. The result has no axis of positions.
    Together(At),
    /// Each position in turn, in prompts of one length.
    Each,
    /// Each of these places in turn, wherever it lies in each prompt.
    EachOf(Vec<Place>),
}

impl Columns {
    /// The positions of each column.
    ///
    /// # Errors
    /// If there is a column for each position, and the prompts differ in length.
    pub fn places(&self, task: &[Example]) -> Result<Vec<At>> {
        Ok(match self {
            Self::Together(at) => vec![at.clone()],
            Self::Each => (0..common_length(task)?.cast_signed()).map(At::index).collect(),
            Self::EachOf(places) => {
                places.iter().map(|place| At::Places(vec![place.clone()])).collect()
            }
        })
    }

    /// The axis of positions, if there is one.
    ///
    /// # Errors
    /// As for [`places`](Self::places).
    pub fn axis(&self, task: &[Example]) -> Result<Option<Axis>> {
        let ticks = self.places(task)?.iter().map(At::to_string).collect();
        Ok((!matches!(self, Self::Together(_))).then(|| Axis::new("position", ticks)))
    }
}

/// The one length of every prompt.
fn common_length(task: &[Example]) -> Result<usize> {
    let len = task.first().map_or(0, |example| example.clean.len());
    for (index, example) in task.iter().enumerate() {
        ensure!(
            example.clean.len() == len,
            "taking each position in turn needs prompts of one length, but {} has {len} tokens and \
             {} has {}; a list such as each:subject.last,-1 aligns them",
            task[0].name(0),
            example.name(index),
            example.clean.len()
        );
    }
    Ok(len)
}

impl From<At> for Columns {
    fn from(at: At) -> Self {
        Self::Together(at)
    }
}

impl From<&At> for Columns {
    fn from(at: &At) -> Self {
        Self::Together(at.clone())
    }
}

impl FromStr for Columns {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().strip_prefix("each:") {
            Some(list) => list.split(',').map(str::parse).collect::<Result<_>>().map(Self::EachOf),
            None if text.trim() == "each" => Ok(Self::Each),
            None => text.parse().map(Self::Together),
        }
    }
}

impl fmt::Display for Columns {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Together(at) => at.fmt(f),
            Self::Each => f.pad("each"),
            Self::EachOf(places) => f.pad(&format!("each:{}", At::Places(places.clone()))),
        }
    }
}

/// What each cell of a sweep changes. See [`Experiment::grid`](crate::Experiment::grid).
///
/// ```
/// use residuum::{At, Example, Experiment, Model, Source, experiments::GridLayout};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// // The last token may not look at the subject, in each pair of layers in turn.
/// let task = [Example::new([5, 17, 42, 8]).span("subject", 1..3).answer([8]).foil([9])];
/// let layout = GridLayout::knockout("subject".parse()?).at(At::last()).window(2);
/// let experiment = Experiment::new(&model, &task).source(Source::Zero);
/// let sweep = experiment.grid(&layout)?.fill(|cells| experiment.measure(cells))?;
/// assert_eq!(sweep.axes[0].name, "layer");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct GridLayout {
    kind: SiteKind,
    unit: Unit,
    /// The keys of a knockout. Without them, a cell takes the values of the experiment's source.
    keys: Option<At>,
    columns: Columns,
    layers: Indices,
    window: usize,
}

/// How much of a layer's site one cell changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Unit {
    Whole,
    /// One head, if the site has heads.
    Head,
    Neuron,
    /// One weight matrix, wherever in the layer it lies.
    Matrix,
}

impl GridLayout {
    /// This layout, without the columns of [`Columns::Each`] that some corrupt prompt has no values for.
    pub(super) fn at_counterparts(&self, task: &[Example]) -> Result<Self> {
        let mut layout = self.clone();
        if self.columns != Columns::Each
            || self.keys.is_some()
            || task.iter().all(Example::is_aligned)
        {
            return Ok(layout);
        }
        let mut kept = Vec::from_iter(0..self.columns.places(task)?.len());
        Example::check_pairs(task, &[&At::All])?;
        for example in task.iter().filter(|example| !example.is_aligned()) {
            let pairs = example.pairs(&At::All, 0)?;
            kept.retain(|own| pairs.binary_search_by_key(own, |pair| pair[0]).is_ok());
        }
        layout.columns = Columns::EachOf(
            kept.into_iter().map(|own| crate::Place::Index(own.cast_signed())).collect(),
        );
        Ok(layout)
    }

    /// One kind of site in each layer, and each head of it if it has heads, at every position.
    pub fn sites(kind: SiteKind) -> Self {
        let columns = At::All.into();
        Self { kind, unit: Unit::Head, keys: None, columns, layers: Indices::all(), window: 1 }
    }

    /// Each MLP neuron.
    pub fn neurons() -> Self {
        Self { unit: Unit::Neuron, ..Self::sites(SiteKind::MlpPost) }
    }

    /// Each of a layer's [matrices](crate::weights::Block::matrices), swapped for that of the
    /// experiment's [`other`](crate::Experiment::other) model.
    pub fn weights() -> Self {
        Self { unit: Unit::Matrix, ..Self::sites(SiteKind::Q) }
    }

    /// In each layer, no head attends to these keys from the cell's positions.
    pub fn knockout(keys: At) -> Self {
        Self { unit: Unit::Whole, ..Self::knockout_by_head(keys) }
    }

    /// Like [`knockout`](Self::knockout), a head at a time.
    pub fn knockout_by_head(keys: At) -> Self {
        Self { keys: Some(keys), ..Self::sites(SiteKind::Scores) }
    }

    /// Chooses the positions that are changed.
    pub fn at(self, columns: impl Into<Columns>) -> Self {
        Self { columns: columns.into(), ..self }
    }

    /// Only these layers have cells.
    pub fn layers(self, layers: Indices) -> Self {
        Self { layers, ..self }
    }

    /// Each cell changes this many layers together. They are centred on its own, with one more
    /// before it than after if their number is even, and are cut at the model's ends.
    pub fn window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    /// The axes, and the cells in row-major order.
    pub(super) fn cells(
        &self,
        model: &Model,
        task: &[Example],
    ) -> Result<(Vec<Axis>, Vec<Vec<Target>>)> {
        let dims = model.dims();
        let places = self.columns.places(task)?;
        ensure!(
            self.kind.in_layers(),
            "{} lies in no layer, so it cannot be swept",
            self.kind.at(0)
        );
        ensure!(self.window > 0, "a window needs at least one layer");
        let mut layers = self.layers.among(dims.layers, "layer")?;
        // Layers may differ. Those without the site have no cells, and a head or a neuron that one
        // lacks has a cell that changes nothing.
        let has_site = |&layer: &usize| model.has_site(self.kind.at(layer));
        if layers.iter().any(has_site) {
            layers.retain(has_site);
        }
        let first = layers.first().copied().unwrap_or(0);
        let most = layers.iter().map(|&layer| self.kind.at(layer).members(dims)).max();
        let most = most.unwrap_or(self.kind.heads(dims));
        let members = match self.unit {
            Unit::Whole => None,
            Unit::Head => self.kind.heads(dims).and(most).map(|it| Axis::numbered("head", 0..it)),
            Unit::Neuron => {
                ensure!(self.window == 1, "a neuron lies in one layer, so it takes no window");
                model.check_site(self.kind.at(first))?;
                Some(Axis::numbered("neuron", 0..most.unwrap_or(0)))
            }
            Unit::Matrix => {
                model.block(first)?;
                let all = layers.iter().flat_map(|&layer| model.blocks()[layer].matrices());
                let by_site = BTreeMap::from_iter(all.map(|(name, kind)| (kind, name.into())));
                Some(Axis::new("tensor", by_site.into_values().collect()))
            }
        };
        let in_a_layer = members.as_ref().map_or(1, |axis| axis.ticks.len());
        let count = layers.len().saturating_mul(in_a_layer).saturating_mul(places.len());
        let targets = count.saturating_mul(self.window.min(dims.layers));
        limits::check("the number of cells", count, limits::CELLS)?;
        limits::check("the number of cells times the window", targets, 8 * limits::CELLS)?;

        let mut cells = Vec::with_capacity(count);
        for &layer in &layers {
            for member in 0..in_a_layer {
                for at in &places {
                    let member = members.as_ref().map(|axis| (member, &*axis.ticks[member]));
                    let window = self.window_around(layer, dims.layers);
                    let targets = window.filter_map(|layer| self.target(model, layer, member));
                    cells.push(targets.map(|target| target.at(at.clone())).collect());
                }
            }
        }
        let axes = [Some(Axis::numbered("layer", layers)), members, self.columns.axis(task)?];
        Ok((axes.into_iter().flatten().collect(), cells))
    }

    fn window_around(&self, layer: usize, layers: usize) -> Range<usize> {
        layer.saturating_sub(self.window / 2)..layers.min(layer + self.window.div_ceil(2))
    }

    /// `member` is a place on the second axis, with its tick.
    fn target(&self, model: &Model, layer: usize, member: Option<(usize, &str)>) -> Option<Target> {
        let site = self.kind.at(layer);
        let whole = match &self.keys {
            Some(keys) => Target::knockout(layer, keys.clone()),
            None => Target::new(site),
        };
        // A window passes over the layers that lack the site. Any other cell is refused when it is run.
        if !model.has_site(site) && model.sites_of(self.kind).next().is_some() && self.window > 1 {
            return None;
        }
        Some(match (self.unit, member) {
            (Unit::Matrix, Some((_, tick))) => {
                let (_, kind) = model.blocks()[layer].matrices().find(|&(name, _)| name == tick)?;
                Target::new(kind.at(layer)).swap_weights()
            }
            (_, Some((member, _))) if Some(member) >= site.members(model.dims()) => return None,
            (Unit::Neuron, Some((neuron, _))) => whole.neuron(neuron),
            (_, Some((head, _))) => whole.head(head),
            (_, None) => whole,
        })
    }
}
