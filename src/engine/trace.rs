//! A recorded forward pass, to read from and to resume from.

use std::{fmt, sync::OnceLock};

use super::{Activations, Logits, Run, batch::Engine, plan::transient};
use crate::{Model, Result, Site, SiteKind};

/// The activations of one unchanged pass over a prompt.
///
/// It keeps each layer's stream, queries, keys, values and outputs, and each head's `z` rather than
/// the head's `d_model`-wide output. Patterns and neurons are recomputed when first asked for.
#[derive(Clone)]
pub struct Trace {
    pub(crate) model: Model,
    tokens: Vec<u32>,
    /// By layer, then kind, under canonical names.
    tables: Vec<OnceLock<Activations>>,
}

impl Model {
    /// Runs a prompt and records it.
    ///
    /// # Errors
    /// If the prompt is empty, longer than the context, or holds an id past the vocabulary.
    pub fn trace(&self, tokens: &[u32]) -> Result<Trace> {
        let run = Trace::recording(self, tokens);
        let tables = Engine::new(self).read([run])?.swap_remove(0);
        Ok(Trace::new(self, tokens, tables))
    }
}

/// The sites that a trace always keeps.
fn kept(model: &Model) -> impl Iterator<Item = Site> {
    let sites = model
        .sites()
        .into_iter()
        .filter(|site| !transient(site.kind) && site.kind != SiteKind::ResidPost);
    // Where attention and the MLP are parallel, the engine still adds one and then the other.
    let mids = (0..model.dims().layers)
        .filter(|_| model.parts.parallel)
        .map(|layer| SiteKind::ResidMid.at(layer));
    sites.chain(mids)
}

fn index(site: Site) -> usize {
    site.layer * SiteKind::COUNT + site.kind as usize
}

impl Trace {
    /// The run whose tables [`Trace::new`] takes.
    pub(crate) fn recording<'a>(model: &Model, tokens: &'a [u32]) -> Run<'a> {
        Run { checked: true, ..Run::new(tokens).read_all(kept(model)).logits(Logits::None) }
    }

    pub(crate) fn new(model: &Model, tokens: &[u32], tables: Vec<Activations>) -> Self {
        Self::partial(model, tokens, kept(model).zip(tables))
    }

    /// A trace of only some sites, which can be read but not resumed from.
    pub(crate) fn partial(
        model: &Model,
        tokens: &[u32],
        tables: impl Iterator<Item = (Site, Activations)>,
    ) -> Self {
        let mut trace = Self { tokens: tokens.to_vec(), ..Self::empty(model) };
        for (site, table) in tables {
            trace.tables[index(site.canonical(model.dims()))] = OnceLock::from(table);
        }
        trace
    }

    pub(crate) fn empty(model: &Model) -> Self {
        let tables = vec![OnceLock::new(); (model.dims().layers + 1) * SiteKind::COUNT];
        Self { model: model.clone(), tokens: Vec::new(), tables }
    }

    /// Adds some positions at the end.
    pub(crate) fn append(
        &mut self,
        tokens: &[u32],
        tables: impl Iterator<Item = (Site, Activations)>,
    ) {
        self.tokens.extend(tokens);
        for (site, table) in tables {
            let place = &mut self.tables[index(site.canonical(self.model.dims()))];
            match place.get_mut() {
                Some(old) => old.values.extend(table.values),
                None => *place = OnceLock::from(table),
            }
        }
    }

    /// The table of a canonical site, if it has been computed.
    pub(crate) fn stored(&self, site: Site) -> Option<&Activations> {
        self.tables[index(site)].get()
    }

    /// The prompt.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The model that was run.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The values of any site. What has to be recomputed is kept for the next call.
    ///
    /// # Errors
    /// If the model has no such site.
    pub fn activations(&self, site: Site) -> Result<&Activations> {
        self.model.check_site(site)?;
        let place = &self.tables[index(site.canonical(self.model.dims()))];
        if let Some(table) = place.get() {
            return Ok(table);
        }
        // Computed outside the lock: a thread that waits in the pool may be handed this very call.
        let table = Engine::new(&self.model)
            .read([Run::resume(self).read(site)])?
            .swap_remove(0)
            .swap_remove(0);
        Ok(place.get_or_init(|| table))
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Trace").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}
