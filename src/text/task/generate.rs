//! Tasks that need no file.

use std::{collections::BTreeSet, fmt::Write, str::FromStr};

use serde_json::{Value, json};

use crate::{Error, Result, error::ensure, limits, random::Random, text::Tokenizer};

/// A task that can be generated. It parses from `ioi`, `ioi-flip`, `induction` and `greater-than`.
///
/// ```
/// use residuum::text::BuiltIn;
///
/// assert_eq!("greater-than".parse::<BuiltIn>()?, BuiltIn::GreaterThan);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BuiltIn {
    /// Indirect object identification (Wang et al. 2022), with the marks `IO`, `S1`, `S1+1` and `S2`.
    /// The corrupt prompt has three other names.
    #[default]
    Ioi,
    /// Random words, and then the start of them again. The corrupt prompt has other words first.
    Induction,
    /// A span of years, whose end must come after its start (Hanna et al. 2023). The corrupt prompt
    /// starts in year 01. The mark `YY` is the last token of the start year.
    GreaterThan,
    /// The prompts of [`Ioi`](Self::Ioi) in the form that MIB scores circuits on: the corrupt prompt has
    /// the indirect object in place of the second subject, so that the foil is its answer.
    IoiFlip,
}

const BUILT_IN: [(&str, BuiltIn); 4] = [
    ("ioi", BuiltIn::Ioi),
    ("ioi-flip", BuiltIn::IoiFlip),
    ("induction", BuiltIn::Induction),
    ("greater-than", BuiltIn::GreaterThan),
];

impl FromStr for BuiltIn {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        crate::error::by_name("built-in task", name, BUILT_IN)
    }
}

impl std::fmt::Display for BuiltIn {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(BUILT_IN.iter().find(|(_, task)| task == self).map_or("", |(name, _)| name))
    }
}

const NAMES: &str = "Mary John Tom James Dan Martin Amy Scott Sarah David Kate Paul Anna Mark Laura Peter Alice Henry Jane Adam";
const PLACES: &str = "store garden school office market station hospital library";
const THINGS: &str = "ring book ball drink letter ticket bag key";
const TEMPLATES: [&str; 4] = [
    "When {A} and {B} went to the {P}, {C} gave a {T} to",
    "After {A} and {B} arrived at the {P}, {C} handed a {T} to",
    "While {A} and {B} were working at the {P}, {C} passed a {T} to",
    "Then {A} and {B} had lunch near the {P}, and {C} offered a {T} to",
];
const EVENTS: &str = "war siege voyage dynasty feud reign treaty famine alliance expedition";
const WORDS: &str = "river lamp horse cloud paper stone green window bread music table winter glass road apple \
    chair silver island doctor engine forest salt tower coat bridge sugar moon knife garden train wall fish";

fn pick<'a>(random: &mut Random, words: &'a str, count: usize) -> Vec<&'a str> {
    let words: Vec<_> = words.split_whitespace().collect();
    random.choose(words.len(), count).into_iter().map(|index| words[index]).collect()
}

impl BuiltIn {
    /// `count` seeded pairs as JSON Lines, for [`TaskFile::parse`](super::TaskFile::parse). Only pairs
    /// that line up under this tokenizer, with answers of one token, are kept.
    ///
    /// # Errors
    /// If the tokenizer lets too few through, or `count` is past the limit on prompts.
    pub fn generate(self, tokenizer: &Tokenizer, count: usize, seed: u64) -> Result<String> {
        limits::check("the number of prompts", count, limits::PROMPTS)?;
        let mut random = Random::new(seed);
        let mut lines = String::new();
        let mut failures = 0;
        let fits = |pair: &Value| -> Result<bool> {
            let len = |key: &str| {
                tokenizer.encode(pair[key].as_str().unwrap_or_default(), false).map(|ids| ids.len())
            };
            let mut ends = ["answer", "foil"].into_iter().filter_map(|key| pair[key].as_str());
            Ok(len("clean")? == len("corrupt")?
                && ends
                    .all(|end| tokenizer.encode_continuation(end).is_ok_and(|ids| ids.len() == 1)))
        };
        for _ in 0..count {
            loop {
                let pair = match self {
                    Self::Ioi | Self::IoiFlip => {
                        Some(ioi(tokenizer, &mut random, self == Self::IoiFlip)?)
                    }
                    Self::Induction => Some(induction(&mut random)),
                    Self::GreaterThan => greater_than(tokenizer, &mut random)?,
                };
                if let Some(pair) = pair
                    && fits(&pair)?
                {
                    // Writing to a string cannot fail.
                    let _ = writeln!(lines, "{pair}");
                    failures = 0;
                    break;
                }
                failures += 1;
                ensure!(
                    failures < 500,
                    "this tokenizer does not give the task's words as single tokens; write a task file"
                );
            }
        }
        Ok(lines)
    }
}

fn ioi(tokenizer: &Tokenizer, random: &mut Random, flips: bool) -> Result<Value> {
    let names = pick(random, NAMES, 5);
    let group = random.below(TEMPLATES.len());
    let object = random.below(2);
    let frame = TEMPLATES[group]
        .replace("{P}", pick(random, PLACES, 1)[0])
        .replace("{T}", pick(random, THINGS, 1)[0]);
    let fill = |[a, b, c]: [&str; 3]| frame.replace("{A}", a).replace("{B}", b).replace("{C}", c);
    let io = names[object];
    let subject = names[1 - object];
    let clean = fill([names[0], names[1], subject]);
    let spans = [clean.find(io), clean.find(subject), clean.rfind(subject)]
        .map(|start| start.map_or(0..1, |byte| byte..byte + 1));
    let marks: Vec<_> = tokenizer
        .encode_spans(&clean, false, spans)?
        .1
        .into_iter()
        .map(|span| span.start)
        .collect();
    let corrupt = if flips { [names[0], names[1], io] } else { [names[2], names[3], names[4]] };
    Ok(json!({
        "clean": clean, "corrupt": fill(corrupt), "group": group,
        "answer": format!(" {io}"), "foil": format!(" {subject}"),
        "marks": {"IO": marks[0], "S1": marks[1], "S1+1": marks[1] + 1, "S2": marks[2]},
    }))
}

fn induction(random: &mut Random) -> Value {
    let words = pick(random, WORDS, 16);
    let prompt = |first: &[&str]| format!("Words: {} {}", first.join(" "), words[..5].join(" "));
    json!({
        "clean": prompt(&words[..8]), "corrupt": prompt(&words[8..]),
        "answer": format!(" {}", words[5]), "foil": format!(" {}", words[13]),
    })
}

fn greater_than(tokenizer: &Tokenizer, random: &mut Random) -> Result<Option<Value>> {
    let event = pick(random, EVENTS, 1)[0];
    let century = 11 + random.below(7);
    let year = 12 + random.below(77);
    let prompt = |year: usize| {
        format!("The {event} lasted from the year {century}{year:02} to the year {century}")
    };
    // The start must be cut into tokens as the end is being cut.
    let whole = tokenizer.encode_continuation(&format!(" {century}{year}"))?;
    if !whole.starts_with(&tokenizer.encode_continuation(&format!(" {century}"))?) {
        return Ok(None);
    }
    // Where digits are single tokens, the tens decide, and the start's own decade is neither.
    let firsts = |years: std::ops::Range<usize>| -> Result<BTreeSet<String>> {
        let first = |year| {
            Ok(tokenizer
                .encode_continuation(&format!("{year:02}"))?
                .first()
                .map(|&id| tokenizer.token(id)))
        };
        years.map(first).filter_map(Result::transpose).collect()
    };
    let later = firsts(year + 1..100)?;
    let earlier = firsts(2..year + 1)?;
    let answers = &later - &earlier;
    let foils = &earlier - &later;
    let clean = prompt(year);
    let last_digit = clean.find(" to the year").map_or(0..1, |end| end - 1..end);
    let mark = tokenizer.encode_spans(&clean, false, [last_digit])?.1[0].start;
    let pair = json!({
        "clean": clean, "corrupt": prompt(1), "answers": answers, "foils": foils,
        "year": year, "marks": {"YY": mark},
    });
    Ok((!answers.is_empty() && !foils.is_empty()).then_some(pair))
}
