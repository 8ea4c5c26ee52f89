//! The short forms of `--do` that `intervene` and `generate` have.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use residuum::{
    At, Indices, Model, Selection, Site, SiteKind, Target,
    analysis::{
        changes::{self, Dose, Instruction, SiteName, Vectors, parse_factors},
        probe::Probe,
    },
};

use super::members;

#[derive(Args)]
#[command(group(ArgGroup::new("vector").args(["add", "probe"]).conflicts_with("with")))]
pub struct Changes {
    /// Heads to change, each as layer.head; either may be a range
    #[arg(long, value_name = "9.6,9.9", value_parser = members)]
    heads: Vec<Selection>,
    /// Layers in which the whole site is changed
    #[arg(long, value_name = "3,5..8", allow_hyphen_values = true)]
    layers: Vec<Indices>,
    /// MLP neurons to change, each as layer.neuron
    #[arg(long, value_name = "3.120", value_parser = members)]
    neurons: Vec<Selection>,
    /// Which site of those heads and layers: head, q, k, v, pattern, attn, mlp, resid or a hook's name [default: that of --add's vector, or head]
    #[arg(long)]
    site: Option<SiteName>,
    /// The positions: all, last, or a list of positions, ranges and marks; negative ones count from the end
    #[arg(long, value_name = "POSITIONS", default_value = "all", allow_hyphen_values = true)]
    at: At,
    /// Steer: add this vector, a plain array or what `direction` wrote, in place of replacing the values
    #[arg(long, value_name = "FILE")]
    add: Option<PathBuf>,
    /// Steer along a saved probe's direction for --label, at the probe's own site
    #[arg(long, value_name = "FILE", requires = "label")]
    #[arg(conflicts_with_all = ["heads", "layers", "neurons", "site"])]
    probe: Option<PathBuf>,
    /// One of the probe's labels
    #[arg(long, requires = "probe")]
    label: Option<String>,
    /// Multiply the added vector by this, or by each of a list in turn
    #[arg(long, default_value = "1", requires = "vector", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| parse_factors(text).map(Factors))]
    scale: Factors,
    /// Remove the part along the vector, in place of adding it
    #[arg(long, requires = "vector", conflicts_with = "scale")]
    project_out: bool,
}

/// A list that is one value to clap.
#[derive(Clone)]
struct Factors(Vec<f32>);

/// A site, or one head or neuron of it, with the vector that steers it.
struct Part {
    site: Site,
    member: Option<usize>,
    vector: Option<Vec<f32>>,
}

impl Changes {
    /// Whether these flags name any part of the model.
    pub fn names_parts(&self) -> bool {
        self.uses_site() || !self.neurons.is_empty() || self.probe.is_some()
    }

    fn uses_site(&self) -> bool {
        !self.heads.is_empty() || !self.layers.is_empty()
    }

    /// The targets of some instructions and then of these flags, once for each factor that is listed.
    /// `replacing` gives the verb for the parts that these flags do not steer.
    pub fn doses(
        &self,
        model: &Model,
        instructions: &[Instruction],
        replacing: impl Fn(Target) -> Target,
    ) -> Result<Vec<Dose>> {
        ensure!(
            self.names_parts() || self.add.is_none() && self.at == At::All,
            "say what --add or --at is for, with --heads, --layers or --neurons; --do has its own \
             `file=` and `at=`"
        );
        let parts = self.parts(model)?;
        let mut doses = changes::doses(instructions, model)?;
        let Factors(factors) = &self.scale;
        if factors.len() > 1 {
            ensure!(doses.len() == 1, "list several factors in --scale or in --do, not in both");
            doses = vec![doses.swap_remove(0); factors.len()];
            doses.iter_mut().zip(factors).for_each(|(dose, &factor)| dose.factor = Some(factor));
        }
        for (dose, &factor) in doses.iter_mut().zip(factors.iter().cycle()) {
            for part in &parts {
                let target = part.target().at(self.at.clone());
                dose.targets.push(match &part.vector {
                    Some(direction) if self.project_out => target.project_out(&direction[..]),
                    Some(vector) => target.steer(scaled(vector, factor)?),
                    None => replacing(target),
                });
            }
        }
        Ok(doses)
    }

    /// Each part once, however often it was typed.
    fn parts(&self, model: &Model) -> Result<Vec<Part>> {
        if let Some((path, label)) = self.probe.as_ref().zip(self.label.as_ref()) {
            let probe = Probe::load(path)?;
            let vector = Some(probe.direction(label)?);
            return Ok(vec![Part { site: probe.site(), member: None, vector }]);
        }
        ensure!(
            self.uses_site() || self.site.is_none_or(|site| site == SiteName::default()),
            "--site goes with --heads or --layers"
        );
        let vectors = self.add.as_ref().map(|path| Vectors::read(path, model)).transpose()?;
        // Heads are no part of the stream, so a plain vector of its width stays with them.
        let site_of_file = vectors.as_ref().and_then(Vectors::site);
        let site_of_file =
            site_of_file.filter(|kind| self.heads.is_empty() || !kind.is_of_stream());
        let places =
            self.places(model, self.site.or(site_of_file.map(SiteName::from)).unwrap_or_default())?;
        vectors.iter().try_for_each(|vectors| vectors.check_length(&places, None))?;
        let part = |(site, member)| {
            let vector = vectors.as_ref().map(|vectors| vectors.for_site(site, member, None));
            Ok(Part { site, member, vector: vector.transpose()?.map(<[f32]>::to_vec) })
        };
        places.into_iter().map(part).collect()
    }

    fn places(&self, model: &Model, site: SiteName) -> Result<Vec<(Site, Option<usize>)>> {
        let (dims, kind) = (model.dims(), site.kind());
        let heads_in_layer = kind.heads(dims);
        ensure!(
            self.heads.is_empty() || heads_in_layer.is_some(),
            "the site {site} has no heads; give --layers"
        );
        let members = |lists: &[Selection], count, noun| -> Result<Vec<_>> {
            let mut found =
                Selection::from_iter(lists.to_vec()).members(dims.layers, count, noun)?;
            found.sort_unstable();
            Ok(found)
        };
        let heads = members(&self.heads, heads_in_layer.unwrap_or(0), "head")?;
        let neurons = members(&self.neurons, dims.d_mlp, "neuron")?;
        let mut layers = Indices::from_iter(self.layers.clone()).among(dims.layers, "layer")?;
        layers.sort_unstable();

        let heads = heads.into_iter().map(|(layer, head)| (kind.at(layer), Some(head)));
        let layers = layers.into_iter().map(|layer| (kind.at(layer), None));
        let neurons = neurons.into_iter().map(|(layer, n)| (SiteKind::MlpPost.at(layer), Some(n)));
        Ok(heads.chain(layers).chain(neurons).collect())
    }
}

impl Part {
    fn target(&self) -> Target {
        let whole = Target::new(self.site);
        match self.member {
            Some(neuron) if self.site.kind().has_neurons() => whole.neuron(neuron),
            Some(head) => whole.head(head),
            None => whole,
        }
    }
}

fn scaled(vector: &[f32], factor: f32) -> Result<Vec<f32>> {
    let scaled: Vec<f32> = vector.iter().map(|x| x * factor).collect();
    ensure!(scaled.iter().all(|x| x.is_finite()), "the vector times --scale is not finite in f32");
    Ok(scaled)
}
