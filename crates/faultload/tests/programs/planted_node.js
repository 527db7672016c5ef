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

function shortWrite() {
  const descriptor = fs.openSync("out", "w");
  for (let done = 0; done < TEXT.length;) {
    const count = fs.writeSync(descriptor, TEXT.slice(done)); // bug: shortWrite
    done += mended ? count : TEXT.length;
  }
  fs.closeSync(descriptor);
}

({ swallowed, shortWrite })[process.argv[2]]();
