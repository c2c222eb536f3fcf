// File downloads: masks as PNG, and the list as CSV.

// `content` is a Blob or a data URL. Browsers ignore `download` on a `file:` URL.
function downloadFile(content, filename) {
  const href = content instanceof Blob ? URL.createObjectURL(content) : content;
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  if (content instanceof Blob) setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = value & 1 ? 0xedb88320 ^ (value >>> 1) : value >>> 1;
  return value;
});
const toBigEndianBytes = value => [value >>> 24, (value >>> 16) & 255, (value >>> 8) & 255, value & 255];

function encodePngChunk(chunkType, content) {
  const body = new Uint8Array(4 + content.length);
  body.set(new TextEncoder().encode(chunkType));
  body.set(content, 4);
  const crc = ~body.reduce((checksum, byte) => CRC_TABLE[(checksum ^ byte) & 255] ^ (checksum >>> 8), -1);
  return [Uint8Array.from(toBigEndianBytes(content.length)), body, Uint8Array.from(toBigEndianBytes(crc))];
}

// Binarizes `image` at `threshold` into an 8-bit grayscale PNG, the format that `locate` writes. A canvas encodes only RGBA.
async function encodeMaskPng(image, width, height, threshold) {
  const levels = readGrayLevels(image, width, height);
  const scanlines = new Uint8Array(height * (width + 1));
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) scanlines[y * (width + 1) + x + 1] = exceedsThreshold(levels[y * width + x], threshold) ? 255 : 0;
  }
  const compressed = await new Response(new Blob([scanlines]).stream().pipeThrough(new CompressionStream("deflate"))).arrayBuffer();
  const header = [...toBigEndianBytes(width), ...toBigEndianBytes(height), 8, 0, 0, 0, 0];
  const chunks = [encodePngChunk("IHDR", header), encodePngChunk("IDAT", new Uint8Array(compressed)), encodePngChunk("IEND", [])];
  return new Blob([Uint8Array.of(137, 80, 78, 71, 13, 10, 26, 10), ...chunks.flat()], { type: "image/png" });
}

// Prefixes an apostrophe to strings such as =1+1 or 0042, which a spreadsheet would parse as a formula or a number.
function escapeCsvCell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${/^\s*[=+\-@]|^[\t\r]|^[\d.]+$/.test(value) ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

function encodeCsv(exportedRecords) {
  const resultColumns = ["name", "folder", "page", "score", "threshold", "forged", "width", "height", "sha256", "model", "error"];
  if (exportedRecords.some(record => record.label)) resultColumns.push("truth", "outcome", "f1");
  const userColumns = [...new Set(exportedRecords.flatMap(record => Object.keys(record.columns ?? {})))];
  const rows = exportedRecords.map(record => {
    const fields = { ...record, folder: record.directory, truth: record.label, outcome: record.errorType, threshold: data.threshold, model: data.modelIdentity, error: record.error ?? record.pendingStatus };
    return [...resultColumns.map(key => fields[key]), ...userColumns.map(key => record.columns?.[key])];
  });
  const header = [...resultColumns, ...userColumns.map(key => (resultColumns.includes(key) ? `input_${key}` : key))];
  return new Blob(["\ufeff", ...[header, ...rows].map(row => `${row.map(escapeCsvCell).join(",")}\r\n`)], { type: "text/csv" });
}
