//! Rows of figures, the targets that they are held to, and their table and JSON.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use ebbgate::demo::percentile;
use serde_json::{Value, json};

use crate::proxy::Peer;

const COLUMNS: [Peer; 5] = [
    Peer::Ebbgate,
    Peer::Haproxy,
    Peer::Nginx,
    Peer::Envoy,
    Peer::Direct,
];

#[derive(Default)]
pub(crate) struct Report {
    /// The machine, and each program's version.
    setting: BTreeMap<String, String>,
    rows: Vec<Row>,
}

impl Report {
    pub(crate) fn describe(&mut self, what: impl Display, description: impl Display) {
        self.setting
            .insert(what.to_string(), description.to_string());
    }

    pub(crate) fn row(&mut self, name: &str, unit: &'static str) -> &mut Row {
        let index = self.rows.iter().position(|row| row.name == name);
        let index = index.unwrap_or_else(|| {
            self.rows.push(Row {
                name: name.into(),
                unit,
                percent: 50.0,
                targets: Vec::new(),
                cells: BTreeMap::new(),
            });
            self.rows.len() - 1
        });
        &mut self.rows[index]
    }

    /// Markdown, aligned so that it reads as plain text too.
    pub(crate) fn table(&self) -> String {
        let head = ["Measure", "Unit"].map(String::from).into_iter();
        let head = head.chain(COLUMNS.map(|peer| peer.to_string()));
        let mut lines = vec![head.chain(["Target".into()]).collect::<Vec<_>>()];
        lines.extend(self.rows.iter().map(|row| self.line(row)));
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
        let widths: Vec<_> = (0..lines[0].len()).filter_map(width).collect();
        lines.insert(1, widths.iter().map(|width| "-".repeat(*width)).collect());

        let rows = lines.iter().map(|line| {
            let cells = line.iter().zip(&widths);
            let cells = cells.map(|(text, width)| format!("| {text:width$} "));
            cells.collect::<String>() + "|\n"
        });
        let setting = (self.setting.iter()).map(|(what, text)| format!("- {what}: {text}\n"));
        rows.chain(["\n".into()]).chain(setting).collect()
    }

    pub(crate) fn json(&self) -> Value {
        let rows: Vec<_> = self.rows.iter().map(Row::json).collect();
        json!({ "setting": self.setting, "rows": rows })
    }

    fn line(&self, row: &Row) -> Vec<String> {
        let mut line = vec![row.name.clone(), row.unit.into()];
        for peer in COLUMNS {
            let missing = (self.setting.get(&peer.to_string())).is_some_and(|it| it == "missing");
            let note = row.cells.get(&peer).and_then(|cell| cell.note.clone());
            line.push(match (row.value(peer), note) {
                (Some(value), Some(note)) => format!("{} ({note})", Figure(value)),
                (Some(value), None) => Figure(value).to_string(),
                (None, Some(note)) => note,
                (None, None) => if missing { "missing" } else { "" }.into(),
            });
        }
        let targets = row.targets.iter().map(|target| match row.meets(*target) {
            Some(true) => format!("{target}: met"),
            Some(false) => format!("{target}: MISSED"),
            None => format!("{target}: not judged"),
        });
        line.push(targets.collect::<Vec<_>>().join("; "));
        line
    }
}

/// One measure, for each proxy that has it. Its figure is the median of its samples.
pub(crate) struct Row {
    name: String,
    unit: &'static str,
    percent: f64,
    targets: Vec<Target>,
    cells: BTreeMap<Peer, Cell>,
}

impl Row {
    pub(crate) fn add(&mut self, peer: Peer, samples: impl IntoIterator<Item = f64>) -> &mut Self {
        self.cells.entry(peer).or_default().samples.extend(samples);
        self
    }

    /// A few words shown beside the figure, or in its place.
    pub(crate) fn note(&mut self, peer: Peer, note: impl Display) -> &mut Self {
        self.cells.entry(peer).or_default().note = Some(note.to_string());
        self
    }

    /// Shows this percentile of the samples instead of their median.
    pub(crate) fn percentile(&mut self, percent: f64) -> &mut Self {
        self.percent = percent;
        self
    }

    pub(crate) fn targets(&mut self, targets: &[Target]) -> &mut Self {
        self.targets = targets.into();
        self
    }

    pub(crate) fn value(&self, peer: Peer) -> Option<f64> {
        percentile(&self.cells.get(&peer)?.samples, self.percent)
    }

    fn meets(&self, target: Target) -> Option<bool> {
        let bound = match target {
            Target::AtMost(bound) => bound,
            Target::Share(share, peer) => share * self.value(peer)?,
            Target::BestPeer => {
                let others = Peer::ALL.into_iter().filter(|peer| *peer != Peer::Ebbgate);
                others
                    .filter_map(|peer| self.value(peer))
                    .reduce(f64::min)?
            }
        };
        Some(self.value(Peer::Ebbgate)? <= bound)
    }

    fn json(&self) -> Value {
        let cells = self.cells.iter().map(|(peer, Cell { samples, note })| {
            let cell = json!({ "value": self.value(*peer), "samples": samples, "note": note });
            (peer.to_string(), cell)
        });
        let targets = self.targets.iter();
        let targets = targets.map(|it| json!({ "target": it.to_string(), "met": self.meets(*it) }));
        json!({
            "name": self.name,
            "unit": self.unit,
            "percentile": self.percent,
            "proxies": cells.collect::<Value>(),
            "targets": targets.collect::<Value>(),
        })
    }
}

#[derive(Default)]
struct Cell {
    samples: Vec<f64>,
    note: Option<String>,
}

/// A bound on ebbgate's figure.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    AtMost(f64),
    /// At most this share of a peer's figure.
    Share(f64, Peer),
    /// At most the lowest of the peers' figures.
    BestPeer,
}

impl Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(bound) => write!(f, "≤ {bound}"),
            Self::Share(1.0, peer) => write!(f, "≤ {peer}"),
            Self::Share(share, peer) => write!(f, "≤ {} × {peer}", Figure(*share)),
            Self::BestPeer => f.write_str("≤ the best peer"),
        }
    }
}

/// Three significant digits, and no fraction for a whole number.
struct Figure(f64);

impl Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = match self.0.abs() {
            whole if whole.fract() == 0.0 => 0,
            ..1.0 => 3,
            ..10.0 => 2,
            ..100.0 => 1,
            _ => 0,
        };
        write!(f, "{:.decimals$}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_judged_on_medians_and_never_met_against_an_absent_peer() {
        let mut report = Report::default();
        let row = report.row("cost", "µs");
        row.add(Peer::Ebbgate, [90.0, 5.0, 4.0])
            .add(Peer::Haproxy, [9.0]);
        assert_eq!(row.meets(Target::BestPeer), Some(true));
        assert_eq!(row.meets(Target::Share(0.5, Peer::Haproxy)), Some(false));
        assert_eq!(row.meets(Target::Share(0.5, Peer::Envoy)), None);
    }
}
