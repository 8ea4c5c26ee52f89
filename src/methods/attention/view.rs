//! Attention weights.

use crate::{analysis::Patterns, methods::prelude::*};

/// With more heads, the terminal gives each one line.
const HEADS_IN_FULL: usize = 4;
/// With more tokens, a map is too wide for a terminal.
const TOKENS_IN_A_MAP: usize = 16;
const KEYS_LISTED: usize = 3;

/// The weights by head, query and key. The page lets the reader pick among the heads.
pub fn patterns(found: &Patterns, tokenizer: Option<&Tokenizer>) -> Result<View> {
    let mut view = View::default();
    let texts = texts_of(tokenizer, &found.tokens);
    let len = texts.len();
    view.attention(&texts, &found.heads, |head, query, key| found.weights[head][query][key])?;
    let by_query_and_key = |figures: Figures| {
        let queries = figures.axis("query", 0..len).label("query_token", &texts)?;
        queries.axis("key", 0..len).label("key_token", &texts)
    };
    let name = |&head: &(usize, usize)| dotted(head);
    let strongest = |row: &[f32]| {
        let weights: Vec<f64> = row.iter().copied().map(f64::from).collect();
        let keys = largest_first(&weights).into_iter().take(KEYS_LISTED);
        let entry =
            |key| format!("{key} {} ({:.3})", quoted(tokenizer, found.tokens[key]), row[key]);
        keys.filter(|&key| row[key] > 0.0).map(entry).collect::<Vec<_>>()
    };
    let heads = found.heads.iter().zip(&found.weights);
    if found.heads.len() > HEADS_IN_FULL {
        let row = |(head, weights): (_, &crate::Activations)| {
            [name(head)].into_iter().chain(strongest(&weights[len - 1]))
        };
        let columns = ["head", "most", "then", "then"];
        view.table("The weights of the last token, with their keys", columns, heads.map(row));
    } else {
        for (head, weights) in heads {
            let title = format!("Head {}", name(head));
            if len <= TOKENS_IN_A_MAP {
                let map = by_query_and_key(Figures::new())?;
                let map = map.value("weight", weights.as_slice().iter().copied())?;
                view.heat_map(title, &map, "weight")?;
                continue;
            }
            let row = |(query, &id): (usize, &u32)| {
                let name = format!("{query} {}", quoted(tokenizer, id));
                [name].into_iter().chain(strongest(&weights[query]))
            };
            let rows = found.tokens.iter().enumerate().map(row);
            view.table(title, ["query", "most", "then", "then"], rows);
        }
    }
    let of_heads = Figures::new().axis("head", found.heads.iter().map(|&(_, head)| head));
    let of_heads = of_heads.label("layer", found.heads.iter().map(|&(layer, _)| layer))?;
    let weights = found.weights.iter().flat_map(|table| table.as_slice().iter().copied());
    view.add_figures(by_query_and_key(of_heads)?.value("weight", weights)?);
    Ok(view)
}
