// Bugs in error paths, each with a mended twin: planted_node.js NAME [mended]. A comment marks the line of each finding.
const fs = require("node:fs");

const TEXT = "one line of the report\n";
const mended = process.argv.length > 3;

function swallowed() {
  fs.writeFileSync("draft", TEXT);
  try {
    fs.writeFileSync("out", TEXT); // bug: swallowed
  } catch (error) {
    if (mended) throw error;
  }
}

function errorAsAbsent() {
  if (mended) {
    if (fs.statSync("kept", { throwIfNoEntry: false })) return;
  } else if (fs.existsSync("kept")) return; // bug: errorAsAbsent
  fs.writeFileSync("kept", "defaults\n");
}

({ swallowed, errorAsAbsent })[process.argv[2]]();
