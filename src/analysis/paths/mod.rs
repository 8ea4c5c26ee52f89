//! Path patching (Wang et al. 2022).

mod ends;

pub use self::ends::{Receivers, Senders};
use crate::{
    Activations, Columns, Experiment, GridLayout, Indices, Intervention, Keep, Logits, Model,
    Needs, Output, Result, Run, Scores, Site, SiteKind, Sweep, Target, TracedPrompt, error::ensure,
    macros::builder_methods,
};

/// For each sender in turn, the metric when only its paths to the receivers carry the source's values
/// at some positions. Given just the [`Receivers`], every head is a sender.
///
/// # Errors
/// As for [`Experiment::measure`], and if there is no receiver or one does not exist.
pub fn paths(
    experiment: &Experiment,
    patching: impl Into<PathPatching>,
    at: impl Into<Columns>,
) -> Result<Sweep> {
    patching.into().sweep(experiment, at.into())
}

/// From every head to these receivers.
impl From<&Receivers> for PathPatching {
    fn from(to: &Receivers) -> Self {
        Self::new([to.clone()])
    }
}

/// Patches only the paths from each head or MLP in turn to some receivers.
///
/// The sender is patched, every other head is frozen, and norms and MLPs are recomputed. What the
/// receivers then get is patched into an otherwise unchanged run.
///
/// ```
/// use residuum::{At, analysis::{PathPatching, Senders, paths}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// let patching = PathPatching::new(["mlp:1".parse()?, "v:1.2".parse()?]).from(Senders::Mlps);
/// assert_eq!(paths(&experiment, patching, At::All)?.shape, [2]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathPatching {
    /// Where the paths end. All of these receive together.
    pub to: Vec<Receivers>,
    /// Whether each head or each MLP sends.
    pub from: Senders,
    /// The layers that have senders.
    pub layers: Indices,
    /// Freezes the MLPs as well, so that a path goes along the residual stream and through nothing else.
    pub direct: bool,
}

impl PathPatching {
    /// From every head.
    pub fn new(to: impl IntoIterator<Item = Receivers>) -> Self {
        Self {
            to: to.into_iter().collect(),
            from: Senders::Heads,
            layers: Indices::all(),
            direct: false,
        }
    }

    builder_methods!(from: Senders, layers: Indices, direct: bool);

    fn sweep(&self, experiment: &Experiment, at: Columns) -> Result<Sweep> {
        let model = experiment.model();
        let ends = Ends::new(self, model)?;
        let kind = if self.from == Senders::Heads { SiteKind::Z } else { SiteKind::MlpOut };
        let layout = GridLayout::sites(kind).layers(self.layers.clone()).at(at);
        let mut grid = experiment.grid(&layout)?;
        for cell in grid.cells.iter_mut().filter(|cell| !cell.is_empty()) {
            let frozen = self.frozen_after(sender_of(cell), ends.layers_before(model), model);
            cell.splice(..0, frozen);
        }
        if ends.sites.is_empty() {
            return grid.fill(|cells| experiment.measure(cells));
        }
        let keep = Keep::for_resuming().and(ends.logits.then_some(FINAL));
        let read = ends.sites.iter().map(|&(site, _)| site).chain(ends.logits.then_some(FINAL));
        let received: Vec<Keep> = read.map(|site| Keep::only([site])).collect();
        grid.fill(|cells| {
            let needs = Needs::new(cells.len()).targets(cells.iter().flatten()).keep(keep);
            let needs = received.iter().cloned().fold(needs, Needs::holding);
            experiment.measure_with(&needs, |chunk, scores| {
                let lengths = || chunk.prompts().iter().map(|own| own.trace().tokens().len());
                let bytes = received.iter().map(|keep| keep.bytes(model, lengths().sum())).sum();
                let (most, longest) = (model.dims().heads, lengths().max().unwrap_or(0));
                let together =
                    model.how_many_fit_beside_pass("patching paths", bytes, most, longest)?;
                // A few senders at a time, so that few receivers' values are in memory.
                let by_site = |&a: &usize, &b: &usize| sender_of(&cells[a]) == sender_of(&cells[b]);
                let in_layers = scores.cells().chunk_by(by_site);
                let mut senders = in_layers.flat_map(|layer| layer.chunks(together));
                senders.try_for_each(|own| ends.measure(own, cells, chunk.prompts(), scores))
            })
        })
    }

    /// What is held as it was, from a sender's own layer up to `end`.
    fn frozen_after(&self, sender: Site, end: usize, model: &Model) -> Vec<Target> {
        let first = sender.layer().unwrap_or(0);
        let heads =
            (first + usize::from(self.from == Senders::Mlps)..end).map(|n| SiteKind::Z.at(n));
        let mlps =
            (first..end).flat_map(|layer| [SiteKind::MlpOut.at(layer), SiteKind::PleOut.at(layer)]);
        let mlps = mlps.filter(|&site| self.direct && model.has_site(site));
        heads.chain(mlps).map(|site| Target::new(site).freeze()).collect()
    }
}

const FINAL: Site = SiteKind::Final.at(0);

/// A cell's last target is its sender.
fn sender_of(cell: &[Target]) -> Site {
    cell.last().map_or(FINAL, Target::site)
}

/// The receivers, on one model.
struct Ends {
    /// Each with its head, unless it receives whole.
    sites: Vec<(Site, Option<usize>)>,
    logits: bool,
}

impl Ends {
    fn new(patching: &PathPatching, model: &Model) -> Result<Self> {
        ensure!(!patching.to.is_empty(), "paths need a receiver");
        let logits = patching.to.contains(&Receivers::Logits);
        let mut sites = Vec::new();
        for receivers in &patching.to {
            sites.extend(receivers.sites(model)?);
        }
        // The paths to the logits then go through every MLP already, and would be counted twice.
        if logits && !patching.direct {
            sites.retain(|(site, _)| site.kind() != SiteKind::MlpIn);
        }
        Ok(Self { sites, logits })
    }

    /// How many layers have heads that some receiver reads.
    fn layers_before(&self, model: &Model) -> usize {
        let own_layer = |site: &Site| usize::from(site.kind() == SiteKind::MlpIn);
        let reach = self.sites.iter().map(|(site, _)| site.layer().unwrap_or(0) + own_layer(site));
        reach.max().filter(|_| !self.logits).unwrap_or(model.dims().layers)
    }

    /// Measures some cells whose senders lie in one site.
    fn measure<'c>(
        &self,
        senders: &[usize],
        cells: &[Vec<Target>],
        prompts: &'c [TracedPrompt<'c>],
        scores: &mut Scores<'c>,
    ) -> Result<()> {
        let sender = sender_of(&cells[senders[0]]);
        let is_later = |site: Site| (site.layer(), site.kind()) > (sender.layer(), sender.kind());
        let later: Vec<_> =
            self.sites.iter().copied().filter(|&(site, _)| is_later(site)).collect();
        // The cells of heads that a layer lacks have no sender.
        if sender == FINAL || later.is_empty() && !self.logits {
            return Ok(());
        }

        // The first pass finds what the receivers get.
        let read = later.iter().map(|&(site, _)| site).chain(self.logits.then_some(FINAL));
        let mut runs = Vec::new();
        let mut pairs = Vec::new();
        for prompt in prompts {
            for &cell in senders {
                runs.push(
                    prompt.run_with(&cells[cell])?.logits(Logits::None).read_all(read.clone()),
                );
                pairs.push((cell, prompt));
            }
        }
        let received = scores.model().run_all(runs)?;

        // The second gives them that, and changes nothing else.
        scores.measure_runs(pairs.into_iter().zip(&received).map(|((cell, prompt), output)| {
            Ok((cell, prompt.index(), receiving(prompt, &later, output)?))
        }))
    }
}

/// A run in which each of `receivers` gets what the first pass read there. If that read the final
/// stream too, its change is added to whatever the receivers pass on.
fn receiving<'a>(
    prompt: &'a TracedPrompt,
    receivers: &[(Site, Option<usize>)],
    first_pass: &'a Output,
) -> Result<Run<'a>> {
    let patch = |(&(site, head), values): (&(Site, Option<usize>), &'a Activations)| {
        let whole = Intervention::patch(site, values);
        match head {
            Some(head) => whole.head(head),
            None => whole,
        }
    };
    let run = prompt.run().with_all(receivers.iter().zip(first_pass.reads()).map(patch));
    let Some(changed) = first_pass.reads().get(receivers.len()) else { return Ok(run) };
    let unchanged = prompt.trace().activations(FINAL)?.as_slice();
    let change = changed.as_slice().iter().zip(unchanged).map(|(new, old)| new - old);
    Ok(run
        .with(Intervention::add_each(FINAL, Activations::new(change.collect(), changed.width())?)))
}
