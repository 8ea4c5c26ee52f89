//! One head, whose circuits are read as tokens.

use crate::{analysis::Embedding, methods::prelude::*};

request! {
    /// A head, and how its circuits are read.
    pub struct HeadChoice {
        /// The head, as layer.head
        head: Member,
        /// Take a token to be its embedding alone, without what the first MLP adds
        bare: bool,
        /// How many to list
        #[flag(value("K"))]
        top: usize = 10,
    }
}

impl HeadChoice {
    /// One cell, at this layer and head.
    pub(in crate::methods) fn figures(&self) -> Figures {
        let Member((layer, head)) = self.head;
        Figures::new().axis("layer", [layer]).axis("head", [head])
    }

    pub(in crate::methods) fn embedding(&self) -> Embedding {
        if self.bare { Embedding::Bare } else { Embedding::AfterFirstMlp }
    }
}
