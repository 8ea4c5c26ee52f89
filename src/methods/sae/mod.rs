//! `sae`: sparse autoencoders, and what its subcommands share.

pub mod encode;
pub mod eval;
pub mod feature;
pub mod sweep;
pub mod train;

use std::{path::Path, sync::Arc};

use super::prelude::*;
use crate::{
    Reservation, Site,
    analysis::sae::{Sae, Transcoders},
};

request! {
    /// An autoencoder, and how it is read.
    pub struct SaeChoice {
        /// A folder of SAELens or sparsify, or one on the hub as org/name:folder. `eval` takes transcoders too
        #[flag(kind(ValueKind::Dictionary), value("DIR"), aliases(&["transcoders"]))]
        sae: Stored<Sae>,
        /// Its site, if its config does not say
        site: Option<Site>,
        /// Remove each vector's mean first [default: if its config implies a centred stream, except in `encode`]
        #[flag(aliases(&["center"]))]
        centre: bool,
        /// Leave each vector's mean, whatever its config implies
        #[flag(aliases(&["no-center"]), excludes(&["centre"]))]
        no_centre: bool,
        /// The factor that its inputs were scaled by, if `normalize_activations` is `expected_average_only_in`
        #[flag(value("FACTOR"))]
        norm_scaling_factor: Option<f32>,
    }
}

impl SaeChoice {
    /// Whether it says nothing of how the autoencoder is read.
    fn is_plain(&self) -> bool {
        self.site.is_none() && !self.centre && !self.no_centre && self.norm_scaling_factor.is_none()
    }

    /// The autoencoder as its files and these parameters describe it.
    fn load(&self, workspace: &Workspace) -> Result<Sae> {
        let mut sae = match &self.sae {
            Stored::File(name) => Sae::load(name, self.norm_scaling_factor)?,
            Stored::Held(sae) => {
                ensure!(
                    self.norm_scaling_factor.is_none(),
                    "--norm-scaling-factor goes with an autoencoder's files"
                );
                Sae::clone(sae)
            }
        };
        if self.centre || self.no_centre {
            sae = sae.centred(self.centre);
        }
        if let Some(site) = self.site {
            sae = sae.at(site);
        }
        sae.with_isa(workspace.isa())
    }

    /// The autoencoder, ready for the activations of the workspace's model. One that is in memory
    /// already is taken as it is.
    ///
    /// # Errors
    /// If it cannot be read, or does not fit the model.
    pub fn open(&self, workspace: &Workspace) -> Result<Arc<Sae>> {
        if let (Stored::Held(sae), true) = (&self.sae, self.is_plain()) {
            return Ok(sae.clone());
        }
        let sae = self.load(workspace)?.for_model(workspace.weights()?)?;
        let sae = workspace.tokenizer().into_iter().fold(sae, Sae::for_tokenizer);
        if sae.is_centred() && !self.centre {
            let note = "by its config the autoencoder was trained on a centred stream, so each vector's mean \
                        is removed; --no-centre leaves it";
            workspace.frontend().notice("note", note);
        }
        Ok(Arc::new(sae))
    }

    /// The same with its place in the budget, and the workspace in which sequences start as they did
    /// in its training.
    fn on_model(&self, workspace: &Workspace) -> Result<(Arc<Sae>, Workspace, Reservation)> {
        let sae = self.open(workspace)?;
        let room = workspace.room(1, sae.bytes())?;
        let workspace = as_in_training(workspace, sae.prepends_bos());
        Ok((sae, workspace, room))
    }
}

/// The workspace whose sequences start with the beginning-of-text token, if a dictionary's did and the
/// caller has not said otherwise.
fn as_in_training(workspace: &Workspace, prepends_bos: Option<bool>) -> Workspace {
    let with_bos = workspace.starting(Start::Always);
    match prepends_bos {
        // If the model has no such token, SAELens trains without one, whatever `prepend_bos` says.
        Some(true) if workspace.manner().bos == Start::Usual && with_bos.bos().is_ok() => {
            let note = "its config has `prepend_bos`, so each sequence starts with the beginning-of-text \
                        token, as under --bos";
            workspace.frontend().notice("note", note);
            with_bos
        }
        Some(false) => workspace.starting(Start::Usual),
        _ => workspace.clone(),
    }
}

/// The workspace that reads a corpus without the first token that its tokenizer adds, if a dictionary
/// was trained without one.
fn for_corpus(workspace: &Workspace, prepends_bos: Option<bool>) -> Workspace {
    if prepends_bos == Some(false) { workspace.starting(Start::Never) } else { workspace.clone() }
}

/// Opens transcoders for the workspace's model and tokenizer.
pub(super) fn open_transcoders(workspace: &Workspace, name: &Path) -> Result<Transcoders> {
    let set = Transcoders::load(name, workspace.weights()?, workspace.downloads())?;
    Ok(workspace.tokenizer().into_iter().fold(set, Transcoders::for_tokenizer))
}
