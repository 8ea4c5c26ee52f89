//! Which sites one model has.

use super::{
    attention::Qkv,
    changes::Part,
    site::{Site, SiteKind, SiteKind::*},
    transformer::Model,
};
use crate::{Error, Result, error::ensure};

impl Model {
    /// The main sites of this model, in the order of the forward pass: the embeddings, the stream,
    /// and in each layer the heads, the neurons and what the two add.
    pub fn sites(&self) -> Vec<Site> {
        self.all_sites().into_iter().filter(|site| site.kind.is_main()).collect()
    }

    /// Every site of this model, in the order of the forward pass: those of
    /// [`sites`](Self::sites), and the steps between them, such as the outputs of norms.
    pub fn all_sites(&self) -> Vec<Site> {
        let mut sites = vec![Embed.at(0), PosEmbed.at(0)];
        for layer in 0..self.dims().layers {
            let kinds = SiteKind::all().filter(|kind| kind.in_layers());
            sites.extend(kinds.map(|kind| kind.at(layer)));
        }
        sites.push(Final.at(0));
        sites.retain(|&site| self.has_site(site));
        sites
    }

    /// The site of the stream after some layers: after none it is the sum of the embeddings, and
    /// after all it is `Final`.
    pub fn stream(&self, layers: usize) -> Site {
        if layers < self.dims().layers { ResidPre.at(layers) } else { Final.at(0) }
    }

    /// The site from which a layer's heads take their queries, keys or values. It lies after any norm
    /// that has a site, and in an earlier layer if this one shares that layer's keys and values.
    pub fn attended(&self, layer: usize, input: Qkv) -> Site {
        let lender = self.blocks().get(layer).and_then(|block| block.attention.lender);
        let layer = lender.filter(|_| input != Qkv::Query).unwrap_or(layer);
        let normed = [QNormed, KNormed, VNormed][input as usize].at(layer);
        if self.has_site(normed) { normed } else { input.kind().at(layer) }
    }

    /// The sites of one kind, in each layer that has one.
    pub fn sites_of(&self, kind: SiteKind) -> impl Iterator<Item = Site> + Clone {
        let layers = if kind.in_layers() { self.dims().layers } else { 1 };
        (0..layers).map(move |layer| kind.at(layer)).filter(|&site| self.has_site(site))
    }

    /// Whether this model has a site.
    pub fn has_site(&self, site: Site) -> bool {
        site.layer().is_none_or(|layer| layer < self.dims().layers) && self.lacks(site).is_none()
    }

    /// Checks that this model has a site.
    ///
    /// # Errors
    /// If it has not; the message says why.
    pub fn check_site(&self, site: Site) -> Result<()> {
        let layers = self.dims().layers;
        ensure!(
            site.layer().is_none_or(|layer| layer < layers),
            "there is no {site}: the model has {layers} layers"
        );
        match self.lacks(site) {
            Some(reason) => Err(Error::Input(format!("there is no {site}: {reason}"))),
            None => Ok(()),
        }
    }

    /// Checks that a site has a head: a key-value head, for keys and values.
    ///
    /// # Errors
    /// If the model has no such site, or the site no such head.
    pub fn check_head(&self, site: Site, head: usize) -> Result<()> {
        self.check_site(site)?;
        let Some(heads) = site.heads(self.dims()) else {
            return Err(Error::Input(format!("{site} is not divided into heads")));
        };
        ensure!(head < heads, "there is no head {head}: {site} has {heads} heads");
        Ok(())
    }

    /// Checks that a site has a neuron.
    ///
    /// # Errors
    /// If the model has no such site, or the site no such neuron.
    pub fn check_neuron(&self, site: Site, neuron: usize) -> Result<()> {
        self.check_site(site)?;
        ensure!(site.kind.has_neurons(), "{site} has no neurons");
        let neurons = site.width(self.dims(), 0);
        ensure!(neuron < neurons, "there is no neuron {neuron}: {site} has {neurons} neurons");
        Ok(())
    }

    /// Checks that the model has a site, and the site a part.
    pub(crate) fn check_part(&self, site: Site, part: Part) -> Result<()> {
        match part {
            Part::Whole => self.check_site(site),
            Part::Head(head) => self.check_head(site, head),
            Part::Neuron(neuron) => self.check_neuron(site, neuron),
        }
    }

    /// Why the model has no such site, given that it has the site's layer.
    fn lacks(&self, site: Site) -> Option<&'static str> {
        match site.layer() {
            Some(layer) => self.blocks()[layer].lacks(site.kind),
            None if site.kind == PosEmbed && self.parts.positions.is_none() => {
                Some("this model's positions are rotary")
            }
            None => None,
        }
    }
}
