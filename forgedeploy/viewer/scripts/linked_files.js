// Access to the files beside a report, which a later run may have replaced with those of other images.
//
// A `file:` page can neither fetch a file, download it, nor read the pixels of a linked image, but it can load a
// stylesheet. batch/linked_files.py therefore writes its data as rules of the form `.v<version> { content: "<value>" }`.

// Returns the value of each of `versions` in the stylesheet at `url`, or undefined where the rule or the file is missing.
async function readStylesheetValues(url, versions) {
  if (!versions.length) return [];
  const link = appendElement(document.head, "link", { rel: "stylesheet", href: `${url}?${crypto.getRandomValues(new Uint32Array(1))}` }); // The query bypasses the cache.
  await new Promise(resolve => (link.onload = link.onerror = resolve));
  const probes = versions.map(version => appendElement(document.head, "meta", { className: `v${version}` }));
  const values = probes.map(probe => /^"(.*)"$/.exec(getComputedStyle(probe).content)?.[1]);
  for (const element of [link, ...probes]) element.remove();
  return values;
}

// Returns the URL of each of the linked `files`, or null where it is undefined or the index does not list its version.
async function getVerifiedUrls(files) {
  const versions = files.filter(Boolean).map(file => file.version);
  const values = await readStylesheetValues(data.imageIndexUrl, versions);
  const currentVersions = new Set(versions.filter((_, index) => values[index] !== undefined));
  return files.map(file => (currentVersions.has(file?.version) ? `${file.url}?${file.version}` : null));
}

// Returns the `imageUrls` of `record`, with the URLs of those linked files that still belong to it.
async function resolveImageUrls({ imageUrls, linkedFiles = {} }) {
  const { maskArchive } = linkedFiles;
  const [[original, heatmap], [mask]] = await Promise.all([
    getVerifiedUrls([linkedFiles.original, linkedFiles.heatmap]),
    maskArchive ? readStylesheetValues(maskArchive.url, [maskArchive.version]) : [],
  ]);
  return { original, heatmap, mask, ...imageUrls };
}
