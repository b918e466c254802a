//! Text for people. Colour follows the terminal and `NO_COLOR`.

use std::{
    fmt::{self, Display},
    io::{self, Write},
    time::Duration,
};

use console::{Alignment, StyledObject, measure_text_width, pad_str, style};
use serde::Serialize;

use crate::drain::{Blocker, Outcome, State, Verdict};

/// Unlike `println!`, survives a reader that has gone, as `head` does.
pub(super) fn line(text: impl Display) {
    _ = writeln!(io::stdout(), "{text}");
}

/// To standard error.
pub(super) fn note(text: impl Display) {
    _ = writeln!(io::stderr(), "{text}");
}

pub(super) fn error(cause: impl Display) {
    let label = style("error:").for_stderr().red().bold();
    note(format_args!("{label} {cause}"));
}

pub(super) fn warning(cause: impl Display) {
    let label = style("warning:").for_stderr().yellow().bold();
    note(format_args!("{label} {cause}"));
}

pub(super) fn json(value: &impl Serialize) {
    line(serde_json::to_string_pretty(value).unwrap_or_default());
}

/// Such as "1 call" and "2 calls".
pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// To two or three figures.
pub(super) fn millis(ms: u64) -> String {
    match ms {
        ..1_000 => format!("{ms} ms"),
        1_000..60_000 => format!("{:.1} s", ms as f64 / 1e3),
        _ => humantime::format_duration(Duration::from_secs(ms / 1000)).to_string(),
    }
}

/// Text from a peer may hold escape sequences, which must not reach a terminal.
pub(super) fn inert(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

pub(super) fn state(state: State) -> StyledObject<State> {
    match state {
        State::Starting => style(state).red(),
        State::Warming => style(state).cyan(),
        State::Active => style(state).green(),
        State::Draining => style(state).yellow(),
        State::Drained => style(state).blue(),
    }
}

pub(super) fn outcome(outcome: Outcome) -> StyledObject<Outcome> {
    match outcome {
        Outcome::Clean => style(outcome).green(),
        Outcome::Forced => style(outcome).yellow(),
        Outcome::Unconfirmed | Outcome::Cancelled => style(outcome).red(),
    }
}

/// What a drain found, on one line.
pub(super) fn tally(verdict: &Verdict) -> String {
    let tally = verdict.tally;
    format!(
        "{} in {}: {} finished, {} idle closed, {} cut",
        outcome(verdict.outcome).bold(),
        millis(verdict.elapsed_ms),
        tally.finished,
        tally.idle_closed,
        tally.cut
    )
}

/// The first few, indented, one to a line.
pub(super) fn blockers(blockers: &[Blocker]) -> impl Iterator<Item = String> {
    const SHOWN: usize = 8;
    let more = blockers.len().checked_sub(SHOWN).filter(|more| *more > 0);
    let lines = blockers.iter().take(SHOWN).map(|blocker| {
        let details = [
            blocker.peer.map(|peer| format!(" from {peer}")),
            (blocker.process.as_ref()).map(|it| format!(" ({}, pid {})", it.name, it.pid)),
            blocker.age_ms.map(|age| format!(", {} old", millis(age))),
            (blocker.idle_ms).map(|idle| format!(", idle for {}", millis(idle))),
        ];
        let details: String = details.into_iter().flatten().collect();
        inert(&format!("  {}: {}{details}", blocker.holder, blocker.what))
    });
    lines.chain(more.map(|more| format!("  and {more} more")))
}

/// Columns as wide as their widest cell. A heading that starts with `>` aligns to the right.
pub(super) struct Table {
    alignments: Vec<Alignment>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub(super) fn new(headings: &[&str]) -> Self {
        let alignment = |heading: &&str| match heading.starts_with('>') {
            true => Alignment::Right,
            false => Alignment::Left,
        };
        let title = |heading: &&str| style(heading.trim_start_matches('>')).dim().to_string();
        Self {
            alignments: headings.iter().map(alignment).collect(),
            rows: vec![headings.iter().map(title).collect()],
        }
    }

    pub(super) fn row(&mut self, cells: &[&dyn Display]) {
        self.rows
            .push(cells.iter().map(ToString::to_string).collect());
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut widths = vec![0; self.alignments.len()];
        for row in &self.rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = measure_text_width(cell).max(*width);
            }
        }
        for row in &self.rows {
            let columns = row.iter().zip(&widths).zip(&self.alignments);
            let cells = columns.map(|((cell, width), side)| pad_str(cell, *width, *side, None));
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}
